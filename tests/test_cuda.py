"""On a GPU, every stage must follow the CPU's result. Without one, these are skipped."""

import pytest
import torch
from stages import EVALUATION, GENERATION, TRAINING, Stages

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
EXACT = {"dtype": "float32", "compile": False}
DEFAULT = {"dtype": "auto"}
FRUGAL = {"dtype": "float16", "compile": False, "zero_stage": 3, "offload": True, "activation_checkpointing": True}


@pytest.fixture(scope="module")
def stages(request, tmp_path_factory):
    return Stages(request, tmp_path_factory)


@pytest.mark.parametrize("way", [EXACT, DEFAULT, FRUGAL], ids=["exact", "default", "frugal"])
@pytest.mark.parametrize("name", TRAINING)
def test_training_follows_the_cpu(stages, name, way):
    stages.assert_follows_the_cpu(name, stages.run(name, device="cuda", **way), tolerance=0.05)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_compiled_training_follows_the_cpu(stages, cuda_graphs):
    result = stages.run("dense", device="cuda", dtype="auto", compile=True, cuda_graphs=cuda_graphs)
    stages.assert_follows_the_cpu("dense", result, tolerance=0.05)


@pytest.mark.parametrize("dtype", ["float32", "auto", "float16"])
@pytest.mark.parametrize("name", GENERATION | EVALUATION)
def test_generation_and_evaluation_follow_the_cpu(stages, name, dtype):
    stages.assert_follows_the_cpu(name, stages.run(name, device="cuda", dtype=dtype), tolerance=0.05)
