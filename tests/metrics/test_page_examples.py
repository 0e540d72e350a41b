"""Run the examples in torchregress's documentation, with only the import changed."""

import codeop
import itertools

import matplotlib.pyplot as plt
import pytest
import torch


def extract_examples(page):
    """Yield each block of consecutive Python lines in `page` that starts with an import."""
    lines = page.replace("from torchregress.", "from properly.").splitlines()
    for start, line in enumerate(lines):
        if line.startswith(("import ", "from ")) and not lines[start - 1]:
            yield "\n".join(itertools.takewhile(is_python_line, lines[start:]))


def is_python_line(line):
    try:
        codeop.compile_command(line)
    except SyntaxError:
        return False
    return True


def test_torchregress_documentation_examples_run(shared_data, monkeypatch, capsys):
    page = (shared_data.parent / "pages" / "torchregress-distributional-metrics.txt").read_text()
    show_calls = []
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: show_calls.append(True))
    torch.manual_seed(0)
    mean, std = torch.randn(60, 2), torch.rand(60, 2) + 0.5
    dist = torch.distributions.Normal(mean, std)
    variables = {"mu": mean, "y_pred": mean, "sigma": std, "y_pred_std": std, "dist": dist}
    variables |= {"y_true": dist.sample(), "y_samples": dist.sample((50,))}

    blocks, results = list(extract_examples(page)), {}
    assert len(blocks) == page.count("from torchregress.") == 7
    for block in blocks:
        names = dict(variables)
        exec(block, names)
        results |= names

    assert {type(results[name]) for name in ("loss", "score", "cvm")} == {float}
    assert (results["cov_90"], results["cov_10"]) == pytest.approx((0.9, 0.1), abs=0.025)
    assert results["coverage"].tolist() == pytest.approx([0.5, 0.68, 0.9, 0.95], abs=0.035)
    assert len(capsys.readouterr().out.splitlines()) == 3
    assert show_calls
