import shlex

import numpy as np
import pytest
from hard_rewrites import CAUSAL, GRID, PROVED, SAMPLED, SCORES, WRONG, Case, const

import gerewrite
from gerewrite import PassError, op, rule
from gerewrite.verify import comparison, rewrite_check
from helpers import model_of, run, write


@pytest.fixture
def without_solver(monkeypatch):
    for module in (comparison, rewrite_check):
        monkeypatch.setattr(module, "has_solver", lambda: False)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rewrite_is_refused(name):
    assert WRONG[name].witness_shows_a_difference()
    with pytest.raises(PassError, match="changed the values"):
        WRONG[name].apply()


@pytest.mark.parametrize("name", sorted(WRONG.keys() - {"size_through_a_byte"}))
def test_directed_samples_alone_refuse_it_too(name, without_solver):
    with pytest.raises(PassError, match="changed the values"):
        WRONG[name].apply()


@pytest.mark.parametrize("name", PROVED)
def test_an_exact_rewrite_is_proved(name):
    entry = PROVED[name].apply()
    assert (entry.applied, entry.verified, entry.proved) == (1, 1, 1)


@pytest.mark.parametrize("name", SAMPLED)
def test_a_rewrite_that_rounds_otherwise_is_verified_and_not_proved(name):
    entry = SAMPLED[name].apply()
    assert (entry.applied, entry.verified, entry.proved) == (1, 1, 0)


def test_without_the_solver_samples_decide(without_solver):
    entry = PROVED["gathered_heads"].apply()
    assert (entry.verified, entry.proved) == (1, 0)


def test_a_proof_holds_under_an_assumption_and_says_so():
    window = WRONG["sliding_window_as_causal"]
    entry = window.apply(assume=["S<=512"])
    assert entry.proved == 1
    assert any("S<=512" in sentence.replace(" ", "") for sentence in entry.assumptions)
    with pytest.raises(PassError, match="S=513"):
        window.apply(assume=["S<=513"])


def test_a_window_too_wide_to_run_is_unverified():
    before = GRID + const(w=1 << 20) + "d = Sub(row, col) near = Less(d, w) m = And(causal, near) y = Where(m, x, low)"
    entry = Case(SCORES, before, CAUSAL).apply()
    assert entry.unverified == 1
    assert "too large to run" in next(iter(entry.reasons))


def test_the_error_has_the_reason_then_the_input_then_the_nodes():
    @rule(lambda x, causal, near, low: op.Where(op.And(causal, near), x, low))
    def drop_window(x, causal, low):
        return op.Where(causal, x, low)

    with pytest.raises(PassError, match=r"was .*, and is now .*, at B=1, S=513, .*; it rewrote the Where"):
        gerewrite.apply(WRONG["sliding_window_as_causal"].model(), drop_window)
    with pytest.raises(PassError, match=r"where x\[\d+\] = -100"):
        WRONG["ignore_index"].apply()


def test_a_square_that_overflows_float16_is_wrong():
    signature = "(float16[N] x) => (float16[N] y)"
    case = Case(signature, "y = Abs(x)", "s = Mul(x, x) y = Sqrt(s)")
    with pytest.raises(PassError, match="changed the values"):
        case.apply()


def test_inputs_that_cannot_reach_a_rewrite_do_not_count():
    @rule(lambda m, x, low: op.Where(m, x, low))
    def mask_causally_again(m, x, low):
        gerewrite.require(m.name == "far", "done already")
        return op.Where(op.Cast(op.Trilu(op.Cast(m, to="int64"), upper=0), to="bool"), x, low)

    def model(first):
        detour = " ".join(f"m{k + 1} = Transpose(m{k})" for k in range(40))
        body = f"{GRID} m0 = {first} {detour} far = Identity(m40) y = Where(far, x, low)"
        return model_of(f"g {SCORES} {{ {body} }}", opset=18)

    assert gerewrite.apply(model("Identity(causal)"), mask_causally_again).passes[0].verified == 1
    with pytest.raises(PassError):
        gerewrite.apply(model("Not(causal)"), mask_causally_again)


PLUGIN = """
    from gerewrite import hookimpl, op, rule

    @rule(lambda x, k, z: op.Where(op.Equal(x, k), z, x))
    def drop(x):
        return op.Identity(x)

    @hookimpl
    def run_custom_pass_after_infer_shape():
        return [drop]
"""


def test_a_failure_is_saved_and_replays(cli, tmp_path):
    write("drop.py", PLUGIN)
    WRONG["ignore_index"].model().save("in.onnx")
    command = ("apply", "in.onnx", "--plugin", "drop.py", "--pass", "drop", "-o", "out.onnx")
    assert "--save-failure DIR" in cli(*command).err
    refusal = cli(*command, "--save-failure", "失败 1")
    assert refusal.status == 1
    folder = tmp_path / "失败 1" / "drop"
    inputs = dict(np.load(folder / "inputs.npz"))
    assert -100 in inputs["x"]
    assert (run(folder / "before.onnx", **inputs)[0] != run(folder / "after.onnx", **inputs)[0]).any()
    replay = cli(*shlex.split(refusal.err.split("to replay: gerewrite")[1]))
    assert (replay.status, replay.out.split(":")[0]) == (1, "different")


def test_a_file_is_no_place_for_failures(tmp_path):
    with pytest.raises(gerewrite.WriteError, match="not a folder"):
        WRONG["ignore_index"].apply(save_failure=write(tmp_path / "file", ""))
