import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from helpers import ENV, ROOT, call, posix, took_a_step


@posix
def test_the_wheel_installs_one_name_and_trains_beside_the_users_own_modules():
    pip = [sys.executable, "-m", "pip"]
    call(*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", str(ROOT))
    (wheel,) = Path().glob("*.whl")
    names = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"specl"}

    venv.create("env")  # a new environment, which borrows torch from this one
    call(*pip, "--python", "env/bin/python", "install", "--no-deps", "--no-index", str(wheel))
    (packages,) = Path("env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for name in "model", "data", "probe", "augment", "plumbing":
        Path(f"{name}.py").write_text("raise SystemExit('the user\\'s own module was imported')")

    flags = ["--epochs", "1", "--limit", "64", "--image-size", "8"]
    assert "test accuracy" in call("env/bin/specl", "train_ssl", *flags)
    assert took_a_step(*Path("runs").iterdir())
    program = "from specl.scripts.model import load; import glob, torch"
    program += "; print(list(load(*glob.glob('runs/*'))(torch.rand(2, 3, 9, 9)).shape))"
    assert call("env/bin/python", "-c", program) == "[2, 256]\n"
    imports = "import sys; from specl import spectral_loss; print('torchvision' in sys.modules)"
    assert call("env/bin/python", "-c", imports) == "False\n"

    losses = packages / "specl/__init__.py"  # as if specl.py were edited, and installed again
    losses.write_text(losses.read_text("utf-8").replace("-2 * ", "-3 * "), "utf-8")
    again = subprocess.run(["env/bin/specl", "train_ssl", *flags], env=ENV, capture_output=True)
    assert again.returncode == 1 and b"specl.py has changed" in again.stderr
