from pathlib import Path

from klr_rl.experiments.storage.directories import lock_directory


def test_demo_writes_its_plot_and_logs(klr):
    status, out, _ = klr("demo --steps 100 --seconds 0.05 --out shown")
    assert status == 0
    assert out.rstrip().endswith("tensorboard --logdir shown/tensorboard")
    assert Path("shown/routes.png").exists()
    assert len({events.parent for events in Path("shown/tensorboard").rglob("events.*")}) == 6


def test_demo_rejects_a_locked_directory(klr):
    with lock_directory(Path("busy")):
        assert "another process" in klr("demo --steps 100 --seconds 0.05 --out busy")[2]
