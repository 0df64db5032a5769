"""Each snippet is pasted into its file as the comments say, and the edited code must do what the old did."""

import importlib.util
import re
import textwrap

import pytest
import torch

import opcost

HEAD = (
    "import math\nimport torch\nimport opcost\nfrom torch import nn\nfrom torch.nn import functional as F\n"
)
NET = """
def halves_swapped(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.out = nn.Linear(8, 8), nn.Linear(8, 8)
        self.gain, self.eps, self.calls, self.shift = nn.Parameter(torch.rand(8)), 0.25, 0, None

    def forward(self, x):
{}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / f"net{len(list(tmp_path.glob('*.py')))}.py"
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        torch.manual_seed(0)
        return module.Net()

    return load


def source_of(body):
    return HEAD + NET.format(textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8))


def edited(source, replacement):
    """The source with the snippet's function at its top, and its call in place of the lines that it names."""
    function, line, old, new = re.fullmatch(
        r"(.*)# In place of this, from line (\d+):\n(.*)# write:\n(.*)", replacement, re.DOTALL
    ).groups()
    lines = source.splitlines(keepends=True)
    before, rest = "".join(lines[: int(line) - 1]), "".join(lines[int(line) - 1 :])
    indent = re.match(" *", rest)[0]
    old, new = (
        textwrap.indent(re.sub(r"(?m)^# {1,5}", "", part).rstrip("\n"), indent) for part in (old, new)
    )
    assert rest.startswith(old)
    return HEAD + function + before + new + rest.removeprefix(old)


def results(model, shape):
    torch.manual_seed(1)
    x = torch.randn(shape, requires_grad=True)
    output = model(x)
    output.backward(torch.randn_like(output))
    return output, x.grad, [parameter.grad for parameter in model.parameters()], model.calls


BODIES = {
    "statistics under no_grad": """
        with torch.no_grad():
            var, mean = torch.var_mean(x, dim=-1, keepdim=True)
        return (x - mean) / (var + self.eps).sqrt()""",
    "a detached mean": "return (x - x.mean(-1, keepdim=True).detach()) * self.gain",
    "a division by a length": "return (x * x).sum(1) / x.shape[1]",
    "a size from an earlier line": """
        batch, length, width = x.shape
        y = self.fc(x)
        return (y * y).sum(1) / math.sqrt(length - 1) + batch""",
    "a reshape": """
        y = (x * 2).reshape(x.size(0), x.size(1), 2, 4)
        return (y - y.mean(-1, keepdim=True)).exp()""",
    "inside a layer's call": """
        var, mean = torch.var_mean(x, dim=-1, keepdim=True)
        return self.out(
            (x - mean) * torch.rsqrt(var + self.eps)
        )""",
    "after layers' calls": "return self.out(F.silu(self.fc(x)) * (x + self.gain))",
    "after a product": "return ((x @ self.fc.weight).tanh() + 1) * self.gain",
    "a result that is used later": """
        scale = (x * x).mean(-1, keepdim=True) + 1
        y = x * scale.rsqrt()
        return self.fc(y) @ torch.cat([scale] * 8, -1).mean((0, 1)).diag()""",
    "a count of calls": """
        self.calls += 1
        return (x - x.mean(-1, keepdim=True)) * self.gain""",
    "an option": """
        y = (x + 1).exp()
        if self.shift is not None:
            y = y + self.shift
        return y * self.gain""",
    "in place": """
        y = x * 2
        y += 1
        y.relu_()
        return self.fc(y)""",
    "a write that a layer reads": """
        y = self.fc(x)
        y.relu_()
        return self.out(y) @ (y * 2).tanh().transpose(1, 2)""",
    "a loop": """
        carry = x
        for _ in range(2):
            y = (self.fc(x) + 1).tanh()
            carry = y * 3
            x = self.out(y)
        return x @ carry.transpose(1, 2)""",
    "a helper": "return self.fc(x * x.cos() + halves_swapped(x) * x.sin())",
    "dropout": "return F.dropout(x.tanh() * 2, 0.5, True) + x",
    "casts": "return ((x.double() + 1).to(x.dtype) * x).where(x > 0, -x)",
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", BODIES)
def test_a_pasted_snippet_keeps_results_and_gradients_at_other_shapes(machine, load, name, mode):
    source = source_of(BODIES[name])
    model = load(source)
    with mode():
        findings = machine.profile(model, torch.randn(3, 5, 8)).findings
    offered = [finding.replacement for finding in findings if finding.replacement]
    assert offered
    for replacement in offered:
        for shape in ((3, 5, 8), (2, 11, 8)):
            expected = results(load(source), shape)
            torch.testing.assert_close(results(load(edited(source, replacement)), shape), expected)


def test_a_snippet_is_the_users_lines_with_the_call_to_write(machine, load):
    body = """
        var, mean = torch.var_mean(x, dim=-1, keepdim=True)
        return self.fc((x - mean) * torch.rsqrt(var + self.eps) * self.gain)"""
    first = machine.profile(load(source_of(body)), torch.randn(4, 8)).findings[0]
    replacement = first.replacement.replace("(var, mean)", "var, mean")  # Python 3.10 adds the brackets.
    assert replacement.splitlines() == [
        "@opcost.fuse",
        "def chain(x, gain, eps=0.25):",
        "    var, mean = torch.var_mean(x, dim=-1, keepdim=True)",
        "    return (x - mean) * torch.rsqrt(var + eps) * gain",
        "# In place of this, from line 19:",
        "#     var, mean = torch.var_mean(x, dim=-1, keepdim=True)",
        "#     return self.fc((x - mean) * torch.rsqrt(var + self.eps) * self.gain)",
        "# write:",
        "#     return self.fc(chain(x, self.gain, self.eps))",
    ]
    assert first.shapes == ("4x8:float32", "8:float32")
    assert first.speedup == pytest.approx(first.seconds / 50e-6)


def pasted(code):
    namespace = {"torch": torch, "opcost": opcost}
    exec(code, namespace)
    return namespace["chain"]


@pytest.mark.parametrize("backward", [False, True])
def test_a_norm_with_constant_statistics_keeps_its_gradient(machine, backward):
    def norm(x):
        with torch.no_grad():
            var, mean = torch.var_mean(x, dim=-1, keepdim=True)
        return (x - mean) * torch.rsqrt(var + 1e-5)

    report = machine.profile(norm, torch.randn(4, 8, requires_grad=backward), backward=backward)
    x = torch.tensor([1.0, 2.0, 4.0], requires_grad=True)
    pasted(report.findings[0].replacement)(x).sum().backward()
    assert x.grad.tolist() == pytest.approx([0.6547] * 3, abs=1e-4)


def test_a_lambdas_snippet_keeps_a_change_of_layout(machine):
    x = torch.randn(4, 8).t()
    (finding,) = machine.profile(lambda x: (x + 1).contiguous(), x).findings
    torch.testing.assert_close(pasted(finding.replacement)(x), (x + 1).contiguous(), check_stride=True)


UNSAFE = {
    "an effect between the lines": """
        y = (x + 1).exp()
        self.calls += 1
        return (y * y).tanh()""",
    "a kept tensor": """
        self.last = y = (x + 1).exp()
        return (y * y).tanh()""",
    "an early return": """
        y = (x + 1).exp()
        if self.training is None:
            return y
        return (y * y).tanh()""",
    "one fixed shape": "return (x.view(3, 5, 8) + 1).exp()",
    "rounds of a loop": """
        for _ in range(3):
            x = (x + 1).tanh()
        return x""",
}


@pytest.mark.parametrize("name", UNSAFE)
def test_no_snippet_is_offered_for_lines_that_cannot_be_moved_or_checked(machine, load, name):
    (finding,) = machine.profile(load(source_of(UNSAFE[name])), torch.randn(3, 5, 8)).findings
    assert len(finding.ops) > 1 and finding.replacement == "" and "function below" not in finding.advice
    assert "Decorate Net.forward" in finding.advice


@pytest.mark.parametrize("fault", ["another shape", "the gradient"])
def test_no_snippet_is_offered_if_fusing_changes_it(machine, load, monkeypatch, fault):
    def faulty(function):
        fused = opcost.fuse(function)
        if fault == "another shape":
            return lambda x: fused(x) if x.shape == (3, 5, 8) else fused(x) + 1
        return lambda x: 2 * fused(x) - fused(x).detach() if x.requires_grad else fused(x)

    model, x = load(source_of("return (x + 1).exp().tanh()")), torch.randn(3, 5, 8)
    assert machine.profile(model, x).findings[0].replacement
    monkeypatch.setattr("opcost.profiling.snippets.fuse", faulty)
    assert not machine.profile(model, x).findings[0].replacement


def test_code_with_no_source_gets_no_snippet(machine):
    (finding,) = machine.profile(eval("lambda x: (x + 1).exp()"), torch.randn(4, 8)).findings
    assert (finding.replacement, finding.speedup) == ("", None)


def test_each_snippet_has_a_name_that_nothing_else_has(machine, load):
    body = """
        y = self.fc((x + 1).exp())
        return (y - 1).tanh().square()"""
    findings = machine.profile(load("chain = None\n" + source_of(body)), torch.randn(4, 8)).findings
    assert {re.search(r"def (\w+)", f.replacement)[1] for f in findings if f.replacement} == {
        "chain2",
        "chain3",
    }


def test_the_line_that_calls_profile_is_never_taken_for_the_models(ticking):
    (finding,) = opcost.profile(torch.nn.functional.softsign, torch.ones(4, 8), repeats=1).findings
    assert len(finding.ops) == 3 and finding.replacement == ""


def test_two_findings_on_the_same_lines_share_one_snippet(machine, load):
    model = load(source_of("return self.fc(F.dropout(x.tanh() * 2, 0.5, self.training) + x)"))
    offered = [f.replacement for f in machine.profile(model, torch.randn(3, 5, 8)).findings if f.replacement]
    assert len(offered) == 2 and len(set(offered)) == 1


def test_a_norm_after_another_functions_sum_gets_a_snippet_for_its_own_lines(machine, load):
    norm = """
def norm(x):
    square = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(square + 1e-5)
"""
    body = """
        h = x + self.gain
        self.calls += 1
        return self.out(norm(h))"""
    source = source_of(body) + norm
    machine.seconds["aten.mean"] = 2e-3
    with torch.no_grad():
        first = machine.profile(load(source), torch.randn(3, 5, 8)).findings[0]
    assert first.ops[0] == "aten.add" and "x.pow(2)" in first.replacement
    expected = results(load(source), (2, 11, 8))
    torch.testing.assert_close(results(load(edited(source, first.replacement)), (2, 11, 8)), expected)
