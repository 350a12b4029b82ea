"""Fields, causes and text of an Origin, under the conditions that training code sets up."""

import functools
import itertools
import linecache
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gradsan

INF, NAN = float("inf"), float("nan")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h):
        return self.function(h)


def explain(function, values=(0.0, 1.0, -1.0, 2.0), **options):
    """The origin of `function(weight).sum()`."""
    model = nn.ParameterDict({"w": nn.Parameter(torch.tensor(values, **options))})
    return gradsan.find_origin(lambda: function(model["w"]).sum(), model)


def code(origin):
    return linecache.getline(origin.filename, origin.lineno)


def nested(function):
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), Apply(function)))


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": functools.partial(torch.compile, backend="aot_eager"),
    "checkpoint": lambda model: functools.partial(checkpoint, model, use_reentrant=False),
    "reentrant checkpoint": lambda model: functools.partial(checkpoint, model, use_reentrant=True),
    "selective checkpoint": lambda model: functools.partial(
        checkpoint,
        model,
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts([torch.ops.aten.addmm.default]),
    ),
    "autocast": torch.autocast("cpu"),
}
PHASES = {
    ("forward", "aten.log"): lambda h: (h - 2).log(),
    ("forward", "aten.sqrt"): lambda h: torch.where(h > 2, (h - 2).sqrt(), h),
    ("backward", "aten.div"): lambda h: (h * 0).sqrt(),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("phase", "op"), PHASES)
def test_every_field_is_right_behind_a_wrapper(wrapper, phase, op):
    function = PHASES[phase, op]
    model, x = nested(function), torch.randn(3, 4, requires_grad=True)
    run = WRAPPERS[wrapper](model)
    origin = gradsan.find_origin(lambda: run(x).sum(), run if isinstance(run, nn.Module) else model)
    assert origin == gradsan.Origin(
        True, phase, op, "1.1", __file__, function.__code__.co_firstlineno, "math"
    )


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autograd.set_detect_anomaly(True)]
)
def test_backward_fault_is_found_whatever_mode_the_caller_is_in(context):
    model, x = nested(lambda h: (h * 0).sqrt()), torch.randn(3, 4)
    with context():
        assert gradsan.find_origin(lambda: model(x).sum(), model).phase == "backward"


def test_callers_autocast_applies_and_its_cached_weights_are_not_taken_for_inputs():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4)
    model[0].weight.data[0, 0] = 1e6
    with torch.autocast("cpu", dtype=torch.float16):
        model(x)
        origin = gradsan.find_origin(lambda: model(x).sum(), model)
        assert torch.is_autocast_enabled("cpu")
    assert (origin.phase, origin.op, origin.module, origin.cause) == (
        "forward",
        "aten._to_copy",
        "0",
        "precision",
    )


def test_module_is_empty_for_the_model_itself_and_none_outside_it():
    model, x = Apply(torch.log), torch.zeros(1)
    assert gradsan.find_origin(lambda: model(x), model).module == ""
    assert gradsan.find_origin(lambda: model(x + 1).log(), model).module is None


def test_statistics_poisoned_by_the_failed_step_do_not_take_the_blame():
    model, x = nn.Sequential(nn.BatchNorm1d(4)), torch.randn(3, 4)
    x[0, 0] = NAN
    model(x)
    assert gradsan.find_origin(lambda: model(x).sum(), model).phase == "input"


@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize("place", ["input", "weights"])
def test_one_bad_value_among_zeros_is_data_and_not_a_mask(place, value):
    model, x = nn.Linear(4, 3), torch.zeros(2, 4)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    (x[0] if place == "input" else model.bias.data)[0] = value
    origin = gradsan.find_origin(lambda: F.cross_entropy(model(x), torch.tensor([0, 1])), model)
    assert (origin.phase, origin.cause) == (place, "data")


def test_mask_from_outside_yields_to_the_operation_that_makes_nan():
    mask = torch.tensor([-INF, 0, 0, 0])
    assert explain(lambda w: (w + mask) * w).op == "aten.mul"


def test_batch_converted_inside_loss_fn_is_an_input():
    batch = np.array([1, NAN, 2, 3], dtype=np.float32)
    assert explain(lambda w: w * torch.from_numpy(batch)).phase == "input"


def test_numbers_collected_with_item_keep_their_origin():
    origin = explain(lambda w: torch.tensor([part.item() for part in w.sqrt()]) * w)
    assert (origin.phase, origin.op, origin.cause) == ("forward", "aten.sqrt", "math")


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda h: torch.tensor([h[0], h[2]] * 2),
        lambda h: torch.tensor(h.tolist()),
        lambda h: torch.from_numpy(h.numpy() * 2),
    ],
    ids=["tensors", "list", "numpy"],
)
def test_value_that_may_have_come_back_from_python_is_not_blamed_on_the_data(round_trip):
    origin = explain(lambda w: round_trip(w.detach().sqrt()) * w)
    assert (origin.phase, origin.lineno, origin.cause) == (
        "forward",
        round_trip.__code__.co_firstlineno,
        None,
    )
    assert "w.detach().sqrt()" in str(origin).partition("\n  suspect")[2]


def test_batch_converted_after_a_mask_was_made_is_still_an_input():
    batch = [1, NAN, 2, 3]
    assert (
        explain(lambda w: w.abs().log().masked_fill(w == 0, -INF).exp() * torch.tensor(batch)).cause == "data"
    )


def test_line_is_the_callers_and_not_that_of_a_tensor_subclass():
    class Image(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(func, types, args, kwargs)

    assert ".log()" in code(explain(lambda w: w.as_subclass(Image).log()))


def test_text_says_when_no_backward_pass_ran():
    assert "detached" in str(explain(lambda w: w.abs().sqrt().detach()))
    assert "detached" not in str(explain(lambda w: w))


def test_loss_whose_backward_has_run_is_refused_with_the_remedy():
    model = nn.Linear(2, 1)
    loss = model(torch.ones(2)).square().sum()
    loss.backward()
    with pytest.raises(ValueError, match="whole forward pass"):
        gradsan.find_origin(lambda: loss, model)


def test_untouched_tensor_returned_as_the_loss_is_an_input():
    loss = torch.tensor(NAN)
    assert gradsan.find_origin(lambda: loss, nn.Identity()).phase == "input"


@pytest.mark.parametrize("failing", [{0}, {1}, {2}, {0, 1}, {0, 2}])
def test_replays_that_disagree_are_intermittent_and_still_give_the_line(failing):
    calls = itertools.count()
    origin = explain(lambda w: w / (0 if next(calls) in failing else 1))
    assert (origin.found, origin.op, origin.cause) == (True, "aten.div", "intermittent")
    assert f"{len(failing)} of 3" in str(origin)


CAUSES = {
    "explicit half": (lambda w: (w * 1e5).half().float(), "precision"),
    "constant made in half": (lambda w: torch.full((4,), 300, dtype=torch.half).square() * w, "precision"),
    "written in place": (
        lambda w: torch.zeros(2, 4).index_fill_(0, torch.tensor(1), 99).exp_() * w,
        "precision",
    ),
    "powers of integers": (lambda w: 2.0 ** torch.arange(198, 202) * w, "precision"),
    "complex": (lambda w: torch.view_as_real(torch.complex(w + 100, w).exp()), "precision"),
    "branch on a rounded value": (lambda w: w / 0 if (w[1] + 1e-9 == 1).item() else w, "precision"),
    "random draws": (lambda w: F.dropout(w * 1e30 * 1e30) + torch.randn(4), "precision"),
    "fused dropout": (lambda w: torch.native_dropout(w.repeat(9) * 1e30 * 1e30, 0.5, True)[0], "precision"),
    "attention": (lambda w: F.scaled_dot_product_attention(*[w.view(1, 1, 2, 2) * 1e30] * 3), "precision"),
    "overflows float64 too": (lambda w: (w * 1000).exp(), "math"),
    "already float64": (lambda w: w.double().log(), "math"),
    "half and wrong": (lambda w: w.half().log(), "math"),
    "literal": (lambda w: torch.where(w > 0, w, NAN), "math"),
}


@pytest.mark.parametrize(("function", "cause"), CAUSES.values(), ids=CAUSES)
def test_cause_is_precision_exactly_when_float64_is_finite(function, cause):
    torch.manual_seed(0)
    assert explain(function).cause == cause


def test_cause_is_unknown_when_the_operation_has_no_float64_kernel():
    @torch.library.custom_op("origin_test::narrow_exp", mutates_args=())
    def narrow_exp(x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.float64:
            raise NotImplementedError
        return x.exp()

    origin = explain(lambda w: narrow_exp(w.detach() + 100))
    assert (origin.op, origin.cause) == ("origin_test.narrow_exp", None)


def test_kernel_that_cannot_be_rerun_passes_on_the_nan_and_not_the_mask():
    @torch.library.custom_op("origin_test::attend", mutates_args=())
    def attend(mask: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return (scores + mask).softmax(0)

    assert explain(lambda w: attend(torch.arange(4.0).log(), w.detach().sqrt())).op == "aten.sqrt"


def test_value_written_behind_torchs_back_is_traced_to_its_memory():
    def kernel(w):
        out = torch.empty(4)
        out.numpy()[:] = NAN
        return out * w

    origin = explain(kernel)
    assert (origin.phase, origin.op, origin.cause) == ("forward", "aten.empty", None)


def test_sparse_gradient_that_overflows_only_when_summed_is_found():
    model = nn.Embedding(2, 1, sparse=True)
    nn.init.zeros_(model.weight)
    origin = gradsan.find_origin(lambda: (model(torch.tensor([1, 1])) * 3e38).sum(), model)
    assert (origin.phase, origin.cause) == ("backward", "precision")


def test_integer_bits_read_as_nan_are_not_taken_for_an_input():
    origin = explain(lambda w: torch.full((4,), -1, dtype=torch.int32).view(torch.float32) * w)
    assert (origin.phase, origin.op) == ("forward", "aten.full")


def test_model_that_runs_on_several_threads_is_refused():
    model = nn.DataParallel(nn.Identity())
    model.device_ids = [0, 1]
    with pytest.raises(ValueError, match="DataParallel"):
        gradsan.find_origin(lambda: model(torch.ones(())), model)


def test_faulty_gradient_hook_is_shown_beside_the_forward_line():
    def hooked(w):
        h = w * 2
        h.register_hook(lambda grad: grad / 0)
        return h

    origin = explain(hooked)
    assert (origin.phase, code(origin).strip()) == ("backward", "h = w * 2")
    assert "grad / 0" in str(origin)


OTHER_TENSORS = {
    "vmap": lambda w: torch.vmap(torch.log)(w),
    "func.grad": lambda w: torch.func.grad(lambda v: (v.log() * v).sum())(w),
    "jagged": lambda w: torch.nested.as_nested_tensor([w[:1], w[1:]], layout=torch.jagged).log().values(),
    "sparse": lambda w: torch.sparse.mm(torch.eye(4).to_sparse(), w.log()[:, None]),
    "sparse csr": lambda w: torch.eye(4).to_sparse_csr() @ w.log()[:, None],
    "sparse view": lambda w: w.detach().log().view(2, 2).to_sparse().t().to_dense(),
    "float8": lambda w: w.log().to(torch.float8_e5m2).float(),
    "foreach": lambda w: torch._foreach_log([w + 5, w])[1],
    "out": lambda w: torch.log(w.detach(), out=torch.empty(0)) * w,
    "inference mode": lambda w: torch.inference_mode()(lambda: w.log().expand(2, 4).reshape(8))().clone(),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("function", OTHER_TENSORS.values(), ids=OTHER_TENSORS)
def test_fault_is_followed_through_other_kinds_of_tensor(function):
    origin = explain(function)
    assert ("log" in origin.op, origin.lineno, origin.cause) == (
        True,
        function.__code__.co_firstlineno,
        "math",
    )


MAKERS = {"aten.log": torch.log, "aten.sqrt": torch.sqrt, "aten.acos": torch.acos}
MOVES = {
    "flip": lambda t: t.flip(0),
    "roll": lambda t: t.roll(2),
    "transpose": lambda t: t.view(3, 3).T.reshape(9),
    "scale in place": lambda t: t.mul_(1),
    "overwrite a slice": lambda t: (t[:3].copy_(t[6:]), t)[1],
    "half": lambda t: t.half().float(),
}


@settings(max_examples=60)
@given(
    st.lists(st.booleans(), min_size=9, max_size=9),
    st.lists(st.sampled_from(list(MOVES)), max_size=4),
    st.sets(st.integers(0, 8), min_size=1),
)
def test_origin_is_the_first_source_among_the_elements_that_the_loss_uses(bad, moves, used):
    def mix(parts):
        joined = torch.cat(parts)
        for move in moves:
            joined = MOVES[move](joined)
        return joined[sorted(used)]

    # The same moves on tags, in place of values, show whose NaN arrive.
    tags = torch.tensor(bad).view(3, 3) * torch.tensor([[1.0], [2.0], [3.0]])
    arriving = [int(tag) for tag in mix(list(tags)) if tag]
    x = torch.where(tags > 0, -2.0, 0.5)
    origin = gradsan.find_origin(
        lambda: mix([make(row) for make, row in zip(MAKERS.values(), x, strict=True)]).sum(), nn.Identity()
    )
    assert origin.op == (list(MAKERS)[min(arriving) - 1] if arriving else None)


MENDS = {
    "masked everywhere": lambda w: w.masked_fill(w < 9, -INF).softmax(0),
    "infinite slope at 0": lambda w: (w * w).sqrt(),
    "no slope": lambda w: torch.hypot(w, w),
    "logarithm of 0": lambda w: w.abs().log(),
    "torch.where": lambda w: torch.where(w > 0, w.abs().log(), 0),
    "Every target is ignored": lambda w: F.cross_entropy(w[None], torch.tensor([-100])),
    "65,504": lambda w: w.half() * 6e4,
    "divisor is 0": lambda w: 1 / w,
    "selection is empty": lambda w: w[w > 9].mean(),
}


@pytest.mark.parametrize("words", MENDS)
def test_text_gives_the_usual_mend_and_no_other(words):
    text = " ".join(str(explain(MENDS[words])).split())
    assert [known for known in MENDS if known in text.partition(" mend ")[2]] == [words]


def test_text_gives_operation_module_line_input_range_and_cause():
    model = nn.Sequential(Apply(lambda h: h.log()))
    origin = gradsan.find_origin(lambda: model(torch.tensor([-3.0, 0, 5])).sum(), model)
    assert str(origin).splitlines()[:7] == [
        "NaN was made by aten.log in module 0, in the forward pass.",
        f"  line      {__file__}:{origin.lineno}",
        "                model = nn.Sequential(Apply(lambda h: h.log()))",
        "  inputs    float32[3], -3 to 5, 1 zero",
        "  output    float32[3], all 1.609, 1 NaN, 1 -Inf",
        "  reaches   the loss",
        "  cause     math: it fails in float64 too",
    ]


def test_text_names_a_bad_weight_and_gives_its_own_shape():
    model = nn.Sequential(nn.Linear(3, 2))
    model[0].weight.data.fill_(1)[0, 0] = NAN
    text = str(gradsan.find_origin(lambda: model(torch.ones(4, 3)).sum(), model))
    assert "NaN came in with 0.weight" in text
    assert "float32[2, 3], all 1, 1 NaN" in text


def test_names_stay_text():
    name = "%s {0}\n\x1b[2J"
    model = nn.ModuleDict({name: Apply(torch.log)})
    origin = gradsan.find_origin(lambda: model[name](torch.zeros(())), model)
    assert origin.module == name
    assert r"%s {0}\n\x1b[2J" in str(origin)


def test_error_caused_by_a_nan_is_raised_and_its_source_logged(caplog):
    with pytest.raises(ValueError, match="Expected parameter loc"):
        explain(lambda w: torch.distributions.Normal(w.sqrt() * 2, 1.0, validate_args=True).mean)
    assert "NaN was made by aten.sqrt" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((torch.ones(()), nn.Identity()), TypeError, "loss_fn must be a function"),
        ((lambda: torch.ones(()), None), TypeError, "model must be"),
        ((lambda: torch.ones(()), nn.Identity(), torch.get_rng_state()), TypeError, "rng_state"),
        ((lambda: 1.0, nn.Identity()), TypeError, "as a tensor, not float"),
        ((lambda: torch.ones(2), nn.Identity()), ValueError, r"shape \(2,\)"),
        ((lambda: torch.ones(()), nn.LazyLinear(1)), ValueError, "lazy"),
    ],
)
def test_bad_argument_is_refused_by_name(arguments, error, words):
    with pytest.raises(error, match=words):
        gradsan.find_origin(*arguments)


NESTED = {
    "grad": torch.func.grad,
    "vmap of grad": lambda f: torch.vmap(torch.func.grad(f)),
    "grad of grad": lambda f: torch.vmap(torch.func.grad(torch.func.grad(f))),
    "hessian": torch.func.hessian,
    "jacrev of jacrev": lambda f: torch.func.jacrev(torch.func.jacrev(f)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("transform", NESTED.values(), ids=NESTED)
def test_derivative_under_nested_transforms_gets_its_forward_line(transform):
    def energy(v):
        size = (v * 2).abs()
        power = size**1.5  # its second derivative is infinite at 0
        return (power + 1).sum()

    assert "size**1.5" in code(explain(transform(energy)))


class LiveMemory(TorchDispatchMode):
    """The most bytes that the outputs of operations, gradsan's own too, have held at once."""

    live = peak = 0

    def __init__(self):
        super().__init__()
        self.seen = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and (storage := result.untyped_storage()) not in self.seen:
            self.seen.add(storage)
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def test_masks_written_in_a_loop_take_memory_in_proportion_to_their_size():
    def largest_total(steps):
        def loss_of(w):
            out = torch.zeros(steps, 256, 4)
            for t in range(steps):
                out[t] = w.detach().masked_fill(w < 0, -INF)
            return out.log_softmax(-1)[..., 0] * w[0]

        with LiveMemory() as memory:
            assert not explain(loss_of).found
        return memory.peak

    assert largest_total(120) < 5 * largest_total(30)
