"""The `doctor` session."""

from noxyard.tools.doctor import _shared_cache
from tests.support.desk import call_in

NOXFILE = """
    import sys
    import noxyard
    from noxyard import CheckoutKind, Needs, NoxyardError, Secret, Settings, pipeline

    class Size(Settings, table="size"):
        tools: tuple[str, ...] = ()

    def touch(plan, **options):
        plan.run("touch", sys.executable, "-c", "open('ran', 'x')", cwd=plan.inputs.root, **options)

    @pipeline(lite=Size(), full=Size(tools=("no-such-tool",)))
    def sized(plan, cfg):
        touch(plan, needs=Needs(tools=cfg.tools))

    @pipeline(variants=("open", "locked"))
    def upload(plan):
        if plan.variant == "locked":
            touch(plan, needs=Needs(tools=("no-such-tool",)), env={"T": Secret("UPLOAD_TOKEN")})
        else:
            touch(plan)

    @pipeline()
    def broken(plan):
        raise NoxyardError("The list is empty.", "Fill it.")

    @pipeline()
    def cloned(plan):
        touch(plan, reads=[plan.checkout(CheckoutKind("genai", "GenAI", ("README",)))])

    noxyard.register("doctor", sized, upload, broken, cloned)
"""


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_each_lack_is_told_once_and_nothing_is_run_or_fetched(yard):
    yard.write("noxfile.py", NOXFILE)
    shown = lines(yard.passes("doctor", "--set", f"sources.genai.git={yard.folder / 'nowhere'}"))
    assert shown[0] == "Ready now: sized (lite), upload(open), cloned"
    assert shown[1].startswith("Try next: nox -s sized -- --profile lite")
    assert shown[shown.index("Sessions") + 1 :] == [
        *("ready sized lite", "ready upload(open)", "ready cloned"),
        *("not ready sized full see 1", "not ready upload(locked) see 1, 2"),
        *("not ready broken see 3", "", "What is missing"),
        *("1. There is no program no-such-tool on the PATH.", "Install it."),
        *("2. The secret UPLOAD_TOKEN is not set.", "Export that variable."),
        *("3. The list is empty.", "Fill it."),
    ]
    assert [each.name for each in yard.folder.iterdir() if each.name[0] not in "._"] == [
        "noxfile.py"
    ]
    assert not yard.cache.exists()


def test_with_nothing_ready_it_starts_with_the_remedy(yard):
    yard.write("noxfile.py", NOXFILE.replace("sized, upload, broken, cloned", "broken"))
    shown = lines(yard.passes("doctor"))
    assert shown[:2] == [
        "No session is ready yet.",
        "first The list is empty. Fill it.",
    ]


def test_the_built_in_sessions_on_a_bare_machine(yard, tmp_path):
    bare = {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    shown = lines(yard.passes("doctor", env=bare))
    assert "Docker no Docker engine answers" in shown
    assert shown[1].startswith("Try next: nox -s smoke")
    assert "ready whisper lite" in shown
    assert not any(line.startswith("not ready whisper") for line in shown)
    onnxruntime, executorch, genai = shown[-3:]
    assert onnxruntime.startswith("ONNX Runtime sources.onnxruntime build_wheel_cuda, ")
    assert "whisper (full), llama2 (full), " in onnxruntime
    assert executorch == "ExecuTorch sources.executorch webgpu_native (full)"
    assert genai == "onnxruntime-genai sources.genai directml"
    assert not any("Windows" in line for line in shown)


def test_a_session_with_no_checkout_is_named_once_without_its_other_lacks(yard):
    yard.write("noxfile.py", NOXFILE.replace("sized, upload, broken, cloned", "cloned, upload"))
    shown = lines(yard.passes("doctor", "--offline"))
    assert shown[0] == "Ready now: upload(open)"
    assert [line for line in shown if "cloned" in line] == ["GenAI sources.genai cloned"]


def test_the_shared_cache_is_tried(desk):
    def said(remote):
        args = ("--set", f"cache.remote={remote}", "--set", "cache.push=true")
        return " ".join(map(str, _shared_cache(call_in(desk.folder, *args))))

    (desk.folder / "team").mkdir()
    assert "it can be read and written" in said(desk.folder / "team")
    assert said(desk.folder / "noxfile.py").strip()
    assert "it can be read" not in said(desk.folder / "noxfile.py")
