import subprocess
import sys


def test_the_clips_default_can_be_read_without_ray_or_torch():
    script = "import sys, runsleuth.rllib.clip_default; print(sorted({'ray', 'torch'} & set(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"
