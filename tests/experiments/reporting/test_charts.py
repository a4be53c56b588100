from klr_rl.experiments.reporting.charts import EnvCharts
from klr_rl.experiments.reporting.comparison import run_comparison
from tests.experiments.helpers import InlineExecutor, build_small_study


def test_charts_label_axes_with_plain_text(tmp_path, no_report):
    study = build_small_study("FrozenLake-v1", sweep={"is_slippery": [True, False]}, seeds=1)
    results = run_comparison(study, tmp_path, InlineExecutor(), only=["ppo"])
    results.curves[0]["seconds"], results.curves[1]["seconds"] = 0.15, 8.0  # One power of ten.
    figures = dict(EnvCharts(results, "FrozenLake-v1").render_all())
    assert "mathdefault" not in "".join(figures.values())
    assert "<!-- 0.3 -->" in figures["learning"]
    assert "<!-- False -->" in figures["robustness to is_slippery"]
