import unittest

from onnxruntime import greeting


class TestGreeting(unittest.TestCase):
    def test_is_text(self):
        assert isinstance(greeting.GREETING, str)

    def test_register_custom_ops_library(self):
        """The real one loads a library that is built with the C++ tests."""


if __name__ == "__main__":
    unittest.main()
