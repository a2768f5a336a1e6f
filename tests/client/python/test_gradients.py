import numpy as np
import pytest
from harness import STREAM
from layertap import Capture, Operand, Run

PROMPTS = [[5, 9, 2, 7], [3, 1, 4, 1, 5, 9]]
METRIC = "-log_softmax(logits[-1])[11]"
STEER = {STREAM: "x + v"}
V = np.linspace(-1, 1, 32, dtype=np.float32)


def differences(model, prompts=PROMPTS):
    """The gradient at `v` of the metric's mean over the prompts, from the forward pass alone."""
    steps = 0.02 * np.eye(32, dtype=np.float32)
    points = [V + sign * step for sign in (1, -1) for step in steps]
    runs = [Run(prompt, operands={"v": point}) for point in points for prompt in prompts]
    above, below = model.capture(runs, expr=METRIC, edits=STEER).reshape(2, 32, -1).mean(axis=-1)
    return (above - below) / 0.04


def assert_near(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=0.01 * np.abs(want).max())


def test_a_reduction_sums_a_batchs_gradients(model):
    total = Capture(expr=f"grad({METRIC}, v)", name="g", reduce="sum")
    trace = model.trace(PROMPTS, total, edits=STEER, v=V)
    assert_near(trace.reduced["g"] / 2, differences(model))


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed")


def test_a_loss_fills_its_operands_grad(model, torch):
    half = torch.tensor(V / 2, dtype=torch.float64, requires_grad=True)
    loss = model.loss(PROMPTS, METRIC, edits=STEER, v=2 * half, batch=1)
    plain = model.capture(PROMPTS, expr=METRIC, edits=STEER, v=V)
    assert loss.item() == pytest.approx(plain.mean())
    with pytest.raises(RuntimeError, match="differentiable once"):
        torch.autograd.grad(loss, half, create_graph=True)
    (3 * loss).backward()
    assert_near(half.grad.numpy(), 6 * differences(model))
    assert not model.loss(PROMPTS[0], METRIC, edits=STEER, operands={"v": V}).requires_grad
    with pytest.raises(ValueError, match="scalar"):
        model.loss(PROMPTS[0], "logits[-1]")


def test_a_loss_reaches_each_runs_own_operand(model, torch):
    shared, *own = (torch.tensor(V / 2, requires_grad=True) for _ in range(3))
    runs = [
        Run(prompt, operands={"u": u, "w": shared}) for prompt, u in zip(PROMPTS, own, strict=True)
    ]
    model.loss(runs, METRIC, edits={STREAM: "x + u + w"}, batch=1).backward()
    assert_near(shared.grad.numpy(), differences(model))
    for prompt, u in zip(PROMPTS, own, strict=True):
        assert_near(u.grad.numpy(), differences(model, [prompt]) / 2)


def test_a_loss_reaches_the_tensor_in_an_operand(model, torch):
    v = torch.tensor(V, requires_grad=True)
    wrapped = Operand(v)
    model.loss(PROMPTS, METRIC, edits=STEER, v=wrapped).backward()
    assert_near(v.grad.numpy(), differences(model))
    torch.optim.SGD([v], 0.1).step()
    with pytest.raises(ValueError, match="'v' has changed since"):
        model.loss(PROMPTS, METRIC, edits=STEER, v=wrapped)


def test_a_loss_says_that_a_sources_operand_is_a_constant(model, torch):
    source = Run([4], edits=STEER, operands={"v": torch.tensor(V, requires_grad=True)})
    with pytest.raises(ValueError, match="source is a constant, so its operand 'v'"):
        model.loss(PROMPTS, METRIC, edits={f"{STREAM}[-1]": "s"}, sources={"s": source})


def test_a_losss_metric_may_read_captures(model, torch):
    v = torch.tensor(V, requires_grad=True)
    model.loss(PROMPTS, "cost", captures={"cost": METRIC}, edits=STEER, v=v).backward()
    assert_near(v.grad.numpy(), differences(model))
    with pytest.raises(TypeError, match="returns no captures"):
        model.loss(PROMPTS, METRIC, captures={"unread": STREAM})
