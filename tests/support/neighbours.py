"""Steps that declare only their arguments, yet read variables and the files beside them."""

import os

from noxyard import OUT, join

# The first variable is held back from steps. The second is one that every step gets.
HELD, PASSED = "FLAVOUR", "ORT_FLAVOUR"
SCRIPT = f"""
cd "$(dirname "$0")"
echo "$(cat present)" "$(test -e optional && cat optional)" "$(ls listed | tr -d '\\n')" \\
  "${HELD}" "${PASSED}"
"""
MAKEFILE = r"""
space := $(subst ,, )
near := $(subst $(space),\ ,$(subst /Makefile,,$(strip $(MAKEFILE_LIST))))
all: named.o unnamed.o ; cat $^ > "$(OUT)/text"
%.o: $(near)/%.in ; cp "$<" $@.new && mv $@.new $@
"""
EDITS = ("present", "optional", "listed", "named.in", "unnamed.in", HELD, PASSED)


def pry(ctx, script):
    """Does in Python what the script does."""
    near = script.parent
    optional = (near / "optional").read_text() if (near / "optional").exists() else ""
    listed = "".join(sorted(each.name for each in (near / "listed").iterdir()))
    words = [(near / "present").read_text(), optional, listed]
    words += [os.environ.get(name, "") for name in ("FLAVOUR", "ORT_FLAVOUR")]
    (ctx.out / "text").write_text(" ".join(words) + "\n")


def add_prying_steps(plan):
    near, tree = plan.inputs.root / "near", plan.state("make")
    make = ("make", "-f", near / "Makefile", join("OUT=", OUT), join("NAMED=", near / "named.in"))
    steps = [
        plan.run("script", "sh", near / "pry.sh", stdout="text"),
        plan.call("function", pry, near / "pry.sh"),
        plan.run("make", *make, cwd=tree),
    ]
    plan.artifact("near", files={step.name: step.out / "text" for step in steps})


class Neighbours:
    """The same folder `near` in each of the projects, and the variables to run them with."""

    def __init__(self, *projects):
        self.folders = [each / "near" for each in projects]
        self.variables = {HELD: "", PASSED: ""}
        self._past = 1_000_000_000
        files = {"pry.sh": SCRIPT, "Makefile": MAKEFILE, "listed/a": ""}
        files |= dict.fromkeys(("present", "named.in", "unnamed.in"), "x")
        for folder in self.folders:
            (folder / "listed").mkdir(parents=True)
            for name, text in files.items():
                (folder / name).write_text(text)

    def edit(self, what):
        """Switch one of `EDITS` to its other state. Each edited file is older than the last."""
        self._past -= 60
        if what in self.variables:
            self.variables[what] = "" if self.variables[what] else "x"
            return what
        for folder in self.folders:
            file = folder / ("listed/b" if what == "listed" else what)
            if what in ("optional", "listed") and file.exists():
                file.unlink()
            else:
                file.write_text("y" if file.exists() and file.read_text() == "x" else "x")
                os.utime(file, (self._past, self._past))
        return what

    def check(self, artifact):
        """Compare the artifact `near` with what a clean run gives."""

        def text(name):
            file = self.folders[0] / name
            return file.read_text() if file.exists() else ""

        listed = "ab" if (self.folders[0] / "listed/b").exists() else "a"
        seen = f"{text('present')} {text('optional')} {listed}  {self.variables[PASSED]}\n"
        clean = {"script": seen, "function": seen, "make": text("named.in") + text("unnamed.in")}
        got = {name: (artifact / name).read_text() for name in clean}
        assert got == clean, f"{got} is not {clean}"
