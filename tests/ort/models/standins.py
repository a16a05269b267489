"""A checkout and packages for the full plans. The tools print what the real ones print.

Each tool misbehaves as the checkout's `fault.txt` says.
"""

import platform

from PIL import Image

from tests.ort import standins
from tests.ort.standins import TOOLS

DEMO = "models/stable_diffusion"
TAG = f"cp311-cp311-linux_{platform.machine()}"

# A language model that looks at one token only. Its weights survive rounding to int4.
WEIGHTS = """
    import numpy as np

    TABLE = (np.add.outer(np.arange(32), 3 * np.arange(32)) % 16 - 8).astype(np.float32)
"""
TORCH = """
    import types
    import numpy as np

    class Tensor(np.ndarray):
        def detach(self): return self
        def numpy(self): return np.asarray(self)

    def tensor(rows): return np.asarray(rows).view(Tensor)
    def set_grad_enabled(_on): pass

    from_numpy, float32 = tensor, np.float32
    nn = types.SimpleNamespace(Linear=type("Linear", (), {}), Parameter=tensor)
    onnx = types.SimpleNamespace(export=lambda: None)
"""
TRANSFORMERS = """
    import types
    import torch
    from weights import TABLE

    class AutoTokenizer:
        def from_pretrained(_folder):
            return lambda texts: {"input_ids": [[ord(c) % 32 for c in text] for text in texts]}

    class AutoModelForCausalLM(torch.nn.Linear):
        weight = torch.tensor(TABLE)
        def from_pretrained(_folder, torch_dtype): return AutoModelForCausalLM()
        def eval(self): return self
        def modules(self): return [self]
        def __call__(self, tokens, use_cache):
            return types.SimpleNamespace(logits=self.weight[tokens])
"""
ONNXRUNTIME = """
    import sys
    import types
    from pathlib import Path
    import numpy as np

    __version__ = "1.21.0"

    def get_available_providers(): return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    class Binding(dict):
        bind_cpu_input = dict.__setitem__
        def bind_output(self, _name): pass
        def synchronize_outputs(self): pass
        def get_outputs(self): return [types.SimpleNamespace(numpy=lambda: self["logits"])]

    class SessionOptions:
        log_severity_level, enable_profiling = 2, False

    class InferenceSession:
        def __init__(self, path, sess_options=None, providers=None):
            self._model_path = Path(path)
            self.used = ["CPUExecutionProvider"] if self._model_path.read_text() == "no-cuda" \\
                else providers
            if getattr(sess_options, "log_severity_level", 2) == 0:
                placed = f"All nodes placed on [{self.used[0]}]. Number of nodes: 1"
                print("] Node placements", placed, file=sys.stderr, flush=True)
        def set_providers(self, providers=None): pass
        def get_providers(self): return self.used
        def get_inputs(self): return [types.SimpleNamespace(name="input_ids")]
        def io_binding(self): return Binding()
        def run_with_iobinding(self, binding):
            binding["logits"] = np.loadtxt(f"{self._model_path}.data")[binding["input_ids"]]
"""
CONVERTER = """
    import sys
    from pathlib import Path
    import numpy as np
    from weights import TABLE

    fault = (Path(__file__).parents[2] / "fault.txt").read_text()
    given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
    if fault == "old-torch":
        print("Detected PyTorch version 2.1.0. Please upgrade", file=sys.stderr)
        sys.exit(0)
    precision = given["--precision"].replace("fp32", "fp32_opt")
    name = f"rank_0_{given['-m'].split('/')[-1]}_decoder_merged_model_{precision}.onnx"
    Path(given["--output"], name).write_text(fault)
    np.savetxt(Path(given["--output"], f"{name}.data"), TABLE[::-1] if fault == "ruined" else TABLE)
    print("Verifying parity on all ONNX models created", file=sys.stderr)
    for close in () if precision == "int4" or fault == "silent" else (True, fault != "mismatch"):
        print(f"Are PyTorch and ONNX Runtime results close? {close}", file=sys.stderr)
        if not close:
            print("Max diff: 41.78", file=sys.stderr)
"""
DRAWER = """
    import shutil, sys
    from pathlib import Path
    import onnxruntime

    here = Path(__file__).parent
    fault = (here.parents[1] / "fault.txt").read_text()
    onnxruntime.InferenceSession(here.parents[1] / "fault.txt", providers=["CUDAExecutionProvider"])
    given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
    Path(given["--framework-model-dir"], "unet").touch()
    output = Path(given["--work-dir"], "ORT_CUDA/sd-v1-5/output")
    output.mkdir(parents=True)
    for number in range({"no-image": 0, "two-images": 2}.get(fault, 1)):
        image = output / f"astronaut_riding_a_h-100{number}-1-1-DDIM-50.png"
        print(f"Saving image 1 / 1 to: {image}")
        like = "error" if fault == "known-bad" else "txt2image-DDIM-50"
        shutil.copyfile(here / f"test/astronaut_riding_{like}.png", image)
        with image.open("ab") as file:
            file.write(f"|{fault}".encode())  # For the checker, which sees only the image.
"""
CHECKER = """
    import sys
    from pathlib import Path

    given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
    drawn, _, fault = Path(given["--image2"]).read_bytes().rpartition(b"|")
    negative = "--negative" in sys.argv
    if fault == b"checker-crash" and negative:
        raise OSError("no weights for ViT-B-16-plus-240")
    Path(given["--cache_dir"], "clip").touch()
    score = 98.12 if drawn == Path(given["--image1"]).read_bytes() else 71.4
    print("similarity Score: ", {score})
    if negative and score > 95:
        sys.exit(print("Why generated this incorrect image") or 1)
    if not negative:
        outcome = "same" if score > 95 else "different"
        print(f"{given['--image1']} and {given['--image2']} are {outcome}")
        sys.exit(score < 95)
"""

# The engine here has no GPU to give, so the steps stop asking for one. All else is the real plan.
NOXFILE = """
    import dataclasses
    import noxyard
    from noxyard.pipelines import llama2 as llama, stable_diffusion as diffusion

    def on_any_machine(plan):
        for name, step in plan.steps.items():
            needs = dataclasses.replace(
                step.needs, gpu=False, gpu_memory_gib=0, memory_gib=0, disk_gib=0
            )
            plan.steps[name] = dataclasses.replace(step, needs=needs)

    @llama.llama2.extend
    def llama2(plan, cfg):
        on_any_machine(plan)

    @diffusion.stable_diffusion.extend
    def stable_diffusion(plan, cfg):
        on_any_machine(plan)

    noxyard.register(llama2, stable_diffusion)
"""


def checkout(folder):
    standins.checkout(
        folder,
        {
            "fault.txt": "",
            "models/llama/requirements.txt": "standin-torch\n",
            "models/llama/convert_to_onnx.py": CONVERTER,
            f"{DEMO}/requirements/requirements.txt": "",
            f"{DEMO}/requirements/cuda11/requirements.txt": "-r ../requirements.txt\n",
            f"{DEMO}/requirements/cuda12/requirements.txt": "-r ../requirements.txt\n",
            f"{DEMO}/demo_txt2img.py": DRAWER,
            f"{DEMO}/test/requirements.txt": "numpy==1.22.2\n",
            f"{DEMO}/test/check_image.py": CHECKER,
        },
    )
    for name, colour in (("error", "black"), ("txt2image-DDIM-50", "orange")):
        picture = folder / TOOLS / DEMO / f"test/astronaut_riding_{name}.png"
        Image.new("RGB", (64, 64), colour).save(picture)
    return folder


def full_options(yard):
    """Prepare `yard` for the full plans, and return the options that run them."""
    yard.write("noxfile.py", NOXFILE)
    yard.write("Llama-2-7b-hf/config.json", "{}")
    packages = {"weights.py": WEIGHTS, "torch.py": TORCH, "transformers.py": TRANSFORMERS}
    standins.wheel(yard.folder / "links", "standin_torch", files=packages)
    yard.write(
        "noxyard.toml",
        """
        packages.find_links = ["./links"]
        llama2.model = "./Llama-2-7b-hf"
        llama2.image.base = "debian:bookworm-slim"
        stable_diffusion.image.base = "debian:bookworm-slim"
        stable_diffusion.image.build_args.PACKAGES = ""
        """,
    )
    source = checkout(yard.folder / "ort")
    return ["--profile", "full", "--source", source, "--wheel", write_wheel(yard)]


def write_wheel(yard, change=""):
    files = {"onnxruntime/__init__.py": ONNXRUNTIME, "onnxruntime/kernel.txt": change}
    return standins.wheel(yard.folder / "dist", "onnxruntime_gpu", tag=TAG, files=files)


def set_fault(yard, fault):
    (yard.folder / "ort" / TOOLS / "fault.txt").write_text(fault)
