import gc
import re
import shutil
import subprocess
import sys
import weakref
import zipfile

import layertap
from harness import ROOT
from layertap._wire import TraceRequest

PROJECT = ROOT / "client/python"
OPTIONAL = ["torch", "transformers", "pandas", "jinja2", "safetensors", "tokenizers"]
OPTIONAL += ["pydantic", "starlette", "uvicorn"]


def test_the_descriptor_is_that_of_the_proto(tmp_path):
    command = ["protoc", "-Iproto", "layertap/v1/trace.proto", "-o"]
    subprocess.run([*command, tmp_path / "fresh"], cwd=ROOT, check=True)
    kept = "client/python/src/layertap/trace.binpb"
    is_fresh = (tmp_path / "fresh").read_bytes() == (ROOT / kept).read_bytes()
    assert is_fresh, f"run: {' '.join(command)} {kept}"


def test_the_classes_of_inner_messages_outlive_a_collection():
    run = TraceRequest().runs.add()
    classes = [weakref.ref(type(inner)) for inner in (run, run.captures.add().reduction)]
    del run
    gc.collect()
    assert all(held() is not None for held in classes)


def test_the_version_is_the_servers(model):
    assert layertap.__version__ == model.description.server_version


def test_it_works_with_its_dependencies_alone(start, expected):
    """The other tests' Python also has the optional packages."""
    script = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL}))
import layertap
model = layertap.connect(sys.argv[1])
model.lens({expected.ids})
print(model.capture([{expected.ids}], "logits[-1]").argmax())
"""
    printed = subprocess.check_output([sys.executable, "-c", script, start().address], timeout=60)
    assert int(printed) == expected["logits"][-1].argmax()


def test_the_wheel_is_whole(tmp_path):
    shutil.copytree(
        PROJECT, tmp_path / "copy", ignore=shutil.ignore_patterns("build", "*.egg-info")
    )
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path / "copy", check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("layertap/")}
        metadata = wheel.read(f"layertap-{layertap.__version__}.dist-info/METADATA").decode()
    sources = [file.relative_to(PROJECT / "src") for file in PROJECT.glob("src/layertap/**/*.*")]
    assert packed == {str(file) for file in sources if "__pycache__" not in file.parts}
    required = re.findall(r"^Requires-Dist: (\w+)[^;\n]*$", metadata, re.MULTILINE)
    assert "!=1.78.1" in metadata
    assert sorted(required) == ["grpcio", "numpy", "protobuf"]
