"""Cards of other generations. The host decides which types and which attention kernel each gets."""

import pickle

import pytest
import torch

import kiln
from devkit.cuda_tests import in_new_process
from devkit.meter import loaded_graphs, relative_error
from devkit.models import on_card
from devkit.models.checks import assert_matches, compiled
from devkit.toys import Residual, counted, noise, seeded

pytestmark = [pytest.mark.mock_card, pytest.mark.slow]


def attention_kernels(work):
    from devkit.card import control

    before = control.counters()
    result = work()
    return result, {name: count for name, count in (control.counters() - before).items() if "attention" in name}


def cubin_architectures():
    """From the flags in each file's header."""

    stored = (fields for graph in loaded_graphs() for fields in pickle.loads(graph.payload)[1]["kernels"].values())
    return sorted({binary[49 if binary[8] >= 8 else 48] for fields in stored for binary in fields[3]})


def sample_scaled_fp8():
    with on_card.loaded("flux_fp8_scaled", share=0.5, lora=True) as case:
        import comfy.model_management as management

        # Kiln goes first, so that the first attention of the process is in its trace.
        case.sample(fast := compiled(case.model), steps=1)
        expected, bound = on_card.reference(case)
        _, eager = attention_kernels(case.sample)
        _, graphs = attention_kernels(lambda: assert_matches(lambda: case.sample(fast), expected, tolerance=bound))
        assert graphs == eager
        model = case.model.model
        return (
            str(model.manual_cast_dtype or model.get_dtype()),
            management.supports_fp8_compute(),
            cubin_architectures(),
        )


@pytest.mark.wide
@pytest.mark.parametrize(
    ("sm", "dtype", "has_fp8"),
    [(75, "float16", False), (86, "bfloat16", False), *((sm, "bfloat16", True) for sm in (89, 90, 120))],
)
def test_each_generation_gets_its_cubins_and_the_hosts_types(sm, dtype, has_fp8):
    # The host's repeats for the audit and the gain would count among the graphs' attention calls.
    found = in_new_process(sample_scaled_fp8, KILN_CARD_SM=sm, KILN_AUDIT="off")
    assert found == [f"torch.{dtype}", has_fp8, [sm]]


class Attending(Residual):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x) * 2


def attend_for_the_first_time():
    block, x = seeded(Attending()), noise(1, 2, 128, 64).bfloat16()
    with counted() as rose:
        kiln.compile_module(block)(x)
        actual, graph = attention_kernels(lambda: block(x))
        expected, eager = attention_kernels(lambda: block.forward(x))
        with torch.nn.attention.sdpa_kernel(list(map(torch.nn.attention.SDPBackend, (2, 1, 3, 0))), set_priority=True):
            reordered = attention_kernels(lambda: (block(x), block(x)) and attention_kernels(lambda: block(x))[1])[0]
    assert relative_error(actual, expected) < 1e-2 and (rose["graph_calls"], rose["eager_calls"]) == (5, 0)
    return graph, eager, reordered


@pytest.mark.wide
def test_the_first_attention_of_a_process_gets_warm_eagers_kernel():
    graph, eager, reordered = in_new_process(attend_for_the_first_time, KILN_CARD_SM=90, KILN_AUDIT="off")
    assert graph == eager == {"cudnn_attention": 1}
    assert reordered == {"efficient_attention": 1}
