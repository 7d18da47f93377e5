"""The package as a user gets it: built, installed elsewhere, and short of some frameworks."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import PathDistribution
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.programs import ROOT, write_program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("git"), reason="needs git"),
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout"),
    pytest.mark.skipif(os.name != "posix", reason="needs symbolic links"),
]

LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning", "torch")
KERAS = ("jax", "jaxlib", "keras", "tensorflow", "tensorflow_cpu", "tf_keras")


def require(*libraries):
    if missing := [name for name in libraries if find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}")


def run(*command, status=0, cwd=None, **variables):
    # PYTHONPATH could lead back to the checkout, and so could the GIT_DIR of a commit hook.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == status, (done.stdout + done.stderr)[-4000:]
    return done


class Environment:
    """A virtual environment with memguard from ``source``, and links to this one's packages.

    Those in ``without`` are really absent: a blocked import would still leave their metadata.
    """

    def __init__(self, folder, source, without=()):
        venv.create(folder, symlinks=True)
        self.python, self.memguard = folder / "bin" / "python", folder / "bin" / "memguard"
        [self.packages] = folder.glob("lib/*/site-packages")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            name = entry.name.partition("-")[0]
            if name not in (*without, "__pycache__") and "memguard" not in name:
                (self.packages / entry.name).symlink_to(entry)
        offline = ("--no-index", "--no-build-isolation", "--no-cache-dir")
        run(self.python, "-m", "pip", "install", *offline, source)

    def output_of(self, code):
        return run(self.python, "-c", code).stdout.strip()

    def import_error(self, module):
        return run(self.python, "-c", f"import {module}", status=1).stderr.splitlines()[-1]


def example(name):
    return (ROOT / "examples" / name).read_text()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A copy of the files that git does not ignore, since a build writes beside them."""
    copy = tmp_path_factory.mktemp("sources")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    return copy


@pytest.fixture(scope="module")
def wheel(sources, tmp_path_factory):
    """Built by way of the source distribution, which therefore has to be complete too."""
    require("build", "pip", "setuptools")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, sources, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def git_url(sources):
    require("pip", "setuptools")
    own_settings = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), ("commit", "-m", "Copy the sources")):
        run(*git, *command, cwd=sources, **own_settings)
    return f"git+{sources.as_uri()}"


@pytest.fixture(scope="module", params=["wheel", "git_url"])
def installed(request, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("venv"), request.getfixturevalue(request.param))


@pytest.fixture(scope="module")
def no_framework(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("venv"), wheel, without=LIGHTNING + KERAS)


def test_the_installed_copy_is_the_one_imported(installed):
    imported = installed.output_of("import memguard; print(memguard.__file__)")

    assert Path(imported).resolve().parent == installed.packages.resolve() / "memguard"


def test_every_file_of_the_package_is_installed(installed, sources):
    def files(folder):
        paths = (path for path in (folder / "memguard").rglob("*") if path.is_file())
        return {str(path.relative_to(folder)) for path in paths if path.suffix != ".pyc"}

    found = files(installed.packages)

    assert found == files(sources / "src")
    assert {"memguard/py.typed", "memguard/reporting/page/templates/page.html"} <= found


def test_the_command_guards_an_unedited_script_and_makes_its_page(installed):
    require("lightning", "jinja2", "plotly")
    write_program(example("lightning_fit.py"), "models.py")
    script = write_program(
        """
        from lightning import Trainer
        from models import Autoencoder, loader

        Trainer(max_epochs=8, logger=False).fit(Autoencoder(), loader(), loader())
        """
    )

    trained = run(installed.memguard, "run", script)
    run(installed.memguard, "report", "--fail-on-leak", "--html", "page.html", status=1)

    assert "validation-leak: model.val_outputs grows" in trained.stderr
    assert "model.val_outputs" in Path("page.html").read_text(encoding="utf-8")


def test_importing_memguard_imports_no_framework(installed):
    modules = installed.output_of("import sys; from memguard import *; print(*sys.modules)").split()

    assert "memguard.loop" in modules
    assert set(modules).isdisjoint((*LIGHTNING, *KERAS, "numpy"))


def test_the_wheel_has_nothing_that_python_or_a_framework_would_load_unasked(wheel):
    """A ``.pth`` file would run in every program, and a Lightning entry point in every Trainer."""
    package, metadata = sorted(zipfile.Path(wheel).iterdir(), key=lambda entry: entry.name)
    distribution = PathDistribution(metadata)

    assert (package.name, distribution.name) == ("memguard", "memguard-ml")
    assert [(e.group, e.name) for e in distribution.entry_points] == [
        ("console_scripts", "memguard")
    ]


@pytest.mark.parametrize(
    ("package", "absent"),
    [
        ("lightning", ("pytorch_lightning", "lightning_fabric")),
        ("pytorch_lightning", ("lightning",)),
    ],
    ids=["lightning", "pytorch_lightning"],
)
def test_either_lightning_package_is_enough(wheel, tmp_path, package, absent):
    require(package)
    environment = Environment(tmp_path, wheel, without=absent + KERAS)
    script = example("lightning_fit.py").replace("import lightning as", f"import {package} as")

    done = run(environment.python, write_program(script))

    assert "validation-leak: model.val_outputs grows" in done.stderr
    assert "pip install keras" in environment.import_error("memguard.keras")


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_keras_with_one_backend_is_enough(wheel, tmp_path, backend):
    require("keras", backend)
    others = tuple(name for name in KERAS if not name.startswith(("keras", backend)))
    environment = Environment(tmp_path, wheel, without=LIGHTNING + others)

    done = run(environment.python, write_program(example("keras_fit.py")), KERAS_BACKEND=backend)

    assert "holder-growth: Preview.predictions grows" in done.stderr
    assert "pip install lightning" in environment.import_error("memguard.lightning")


@pytest.mark.parametrize("framework", ["lightning", "keras"])
def test_a_missing_framework_is_named_and_the_unrelated_memguard_is_not(no_framework, framework):
    error = no_framework.import_error(f"memguard.{framework}")

    assert error.startswith(f"ImportError: memguard.{framework} needs")
    assert f"pip install {framework}" in error
    assert "pip install memguard" not in error.replace("memguard-ml", "")


def test_torch_alone_is_enough_to_guard_an_unedited_loop(wheel, tmp_path):
    require("torch")
    others = (*(name for name in LIGHTNING if name != "torch"), "transformers", "accelerate")
    environment = Environment(tmp_path, wheel, without=others + KERAS)

    done = run(environment.memguard, "run", write_program(example("unedited_loop.py")))

    assert "validation-leak: predictions grows" in done.stderr
    assert "pip install transformers" in environment.import_error("memguard.transformers")


def test_a_plain_loop_and_the_command_need_no_framework(no_framework):
    script = write_program(
        """
        import memguard

        kept = []
        with memguard.watch({}) as guard:
            for epoch in guard.epochs(range(8)):
                kept.append(bytearray(2**20))
        """
    )

    run(no_framework.python, script)
    report = run(no_framework.memguard, "report")

    assert "holder-growth: kept grows" in report.stdout
