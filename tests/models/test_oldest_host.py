"""The main tests again, on the oldest ComfyUI that Kiln supports. A process can hold only one host."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from devkit import prompts
from devkit.host import OLDEST, HostError, find_host
from devkit.meter import relative_error
from devkit.models.checks import TOLERANCE, assert_differs

pytestmark = [pytest.mark.interpreted, pytest.mark.slow]

MAIN_TESTS = [
    "test_families.py::test_a_family_matches_eager_with_its_flops_in_graphs[sd15_inpaint]",
    "test_quantised_weights.py::test_quantised_weights_run_in_graphs_with_and_without_a_lora[flux_fp8_scaled]",
    "test_offloading.py::test_manual_cast_stays_on_and_a_block_holds_its_weights_only_for_its_call",
    "test_offloading.py::test_a_partial_load_stays_compiled_and_applies_its_lora_once[flux]",
    "test_offloading.py::test_gathered_weights_never_lie_in_a_buffer_that_the_host_has_reused",
    "test_offloading.py::test_dynamic_vram_stays_on_and_keeps_the_lora",
    "test_foreign_code.py::test_an_attention_patch_with_state_is_called_from_its_blocks_graph",
    "test_foreign_code.py::test_cancel_stops_a_compiled_run_between_blocks",
    "test_compiled_parts.py::test_a_lora_and_clip_skip_take_effect_before_and_after_compile_clip",
    "test_compiled_parts.py::test_chained_controlnets_keep_their_start_and_end",
    "test_converted_parts.py::test_a_part_keeps_its_class_and_its_graphs_through_copies_and_conversions[clip]",
    "test_converted_parts.py::test_a_conversion_that_takes_only_the_model_and_its_patcher_keeps_the_graphs",
    "test_bad_inputs.py::test_every_input_of_every_node_refuses_a_bad_value_by_its_name",
]


@pytest.fixture(scope="module")
def oldest():
    try:
        return find_host(OLDEST)
    except HostError as missing:
        pytest.skip(str(missing))


def test_the_main_tests_pass_on_the_oldest_host(oldest):
    # The inner run shares this one's graphs.
    shared = Path(os.environ["KILN_CACHE_DIR"]).parent
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *MAIN_TESTS],
        cwd=Path(__file__).parent,
        env={**os.environ, "COMFYUI_DIR": str(oldest), "KILN_TEST_FOLDER": str(shared)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout[-6000:]


@pytest.mark.interpreted(False)
def test_the_pack_loads_and_compiles_in_a_server_of_the_oldest_host(oldest, start_server):
    server = start_server(host=oldest)

    def sample(*chain):
        return server.latent(server.run(prompts.sampling("flux", *chain)))

    expected = sample(prompts.lora("flux"))
    assert_differs(expected, sample())
    actual = sample(prompts.compile_model(sizes="per-resolution"), prompts.lora("flux"))
    assert relative_error(actual, expected) < TOLERANCE
    counters = server.status()["counters"]
    assert counters["graph_calls"] > 0 and counters["eager_calls"] == 0
