import shlex

import numpy as np
import pytest
from hard_rewrites import CAUSAL, GRID, PROVED, SAMPLED, SCORES, WRONG, Case, const

import gerewrite
from gerewrite import PassError, op, rule
from gerewrite.verify.rewrites import comparison
from helpers import build, model_of, run, write


@pytest.fixture
def without_solver(monkeypatch):
    """As for a region that is too large for it."""
    monkeypatch.setattr(comparison, "_MAX_NODES", 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rewrite_is_refused(name):
    assert WRONG[name].witness_shows_a_difference()
    with pytest.raises(PassError, match="changed the values"):
        WRONG[name].apply()


@pytest.mark.slow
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
    entry = Case(SCORES, before, CAUSAL).apply(require_verified=False)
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


def test_a_variance_that_can_turn_negative_is_wrong():
    def mean(x):
        return op.ReduceMean(x, axes=[1])

    def deviation(x):
        return op.Sqrt(mean((x - mean(x)) ** 2) + 1e-5)

    one_pass = rule(deviation)(lambda x: op.Sqrt(mean(x * x) - mean(x) ** 2 + 1e-5))
    with pytest.raises(PassError, match=r"is now nan.*nearly equal"):
        gerewrite.apply(build("onnx", deviation, "float32[N,64]"), one_pass)


def test_a_cap_on_a_count_is_reached():
    def count(flags):
        return op.CumSum(op.Cast(flags, to="int64"), 0)

    def capped(flags):
        return op.Min(count(flags), 511)

    with pytest.raises(PassError, match="was 511, and is now 51"):
        gerewrite.apply(build("onnx", capped, "bool[N]"), rule(capped)(count))


LEAST = float(np.finfo(np.float32).min)


def attend(q, k, v, mask):
    return op.Softmax(q @ op.Transpose(k, perm=[0, 1, 3, 2]) + mask, axis=-1) @ v


def test_a_kernel_that_zeroes_a_hidden_row_is_not_excused_as_rounding():
    def block(q, keep):
        return attend(q, q, q, op.Where(keep, np.float32(0), LEAST))

    model = build("onnx", block, "float32[2,2,5,4]", "bool[2,1,5,5]", opset=23)
    naive = rule(attend)(lambda q, k, v, mask: op.Attention(q, k, v, mask, scale=1.0))
    with pytest.raises(PassError, match=r"is now 0\.0"):
        gerewrite.apply(model, naive)


def test_a_wrong_scale_shows_behind_a_mask_that_is_multiplied_out():
    def block(q, keep):
        return attend(q, q, q, (1 - op.Cast(keep, to="float32")) * LEAST)

    model = build("onnx", block, "float32[2,2,5,4]", "int64[2,1,1,5]")
    with pytest.raises(PassError, match="changed the values"):
        gerewrite.apply(model, rule(attend)(lambda q, k, v, mask: attend(op.Mul(q, 1.01), k, v, mask)))


def test_sizes_are_chosen_at_which_a_computed_size_is_above_1():
    def block(image):
        patches = op.Conv(image, np.ones((4, 1, 14, 14), "f") / 99, strides=[14, 14])
        return op.Softmax(op.Reshape(patches, [1, 4, -1]), axis=-1)

    with pytest.raises(PassError, match="changed the values"):
        gerewrite.apply(
            build("onnx", block, "float32[1,1,H,W]"), rule(lambda x: op.Softmax(x, axis=-1))(lambda x: x * 0 + 1)
        )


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
