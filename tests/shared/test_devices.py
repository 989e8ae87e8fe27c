"""Device and precision selection, on mocked hardware."""

from unittest.mock import Mock

import pytest
import torch

from gsvln.shared import devices
from gsvln.shared.errors import UserError

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def mock_gpu(monkeypatch, tmp_path):
    """Return a function that mocks a GPU, as PyTorch's build for CUDA 13 reports it."""

    def patch_cuda(is_available, capability=(9, 0), name="H100"):
        (tmp_path / "nvidia0").touch()
        monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: name)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13_ARCHITECTURES)

    return patch_cuda


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (13, 0)])
def test_a_gpu_with_compatible_kernels_is_selected(mock_gpu, capability):
    mock_gpu(is_available=True, capability=capability)
    assert devices.select_device().type == "cuda"


def test_the_error_for_a_v100_names_a_compatible_pytorch_build(mock_gpu):
    mock_gpu(is_available=True, capability=(7, 0), name="Tesla V100")
    with pytest.raises(UserError, match=r"no kernels for the Tesla V100.*torch==2\.14\.1 .*cu126"):
        devices.select_device()


def test_an_old_driver_is_an_error_unless_the_cpu_is_requested(mock_gpu, monkeypatch):
    mock_gpu(is_available=False)
    with pytest.raises(UserError, match=r"driver 580.*cu126.*CUDA_VISIBLE_DEVICES"):
        devices.select_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.select_device().type == "cpu"


def test_training_does_not_fall_back_to_the_cpu(mock_gpu, houses, noise_maps, gsvln, tmp_path):
    mock_gpu(is_available=False)
    status, _, stderr = gsvln("train", "--data", houses.data, "--maps", noise_maps, "--run", tmp_path / "run")
    assert status == 1
    assert "driver 580" in stderr
    assert not (tmp_path / "run").exists()


def test_doctor_reports_an_old_driver(mock_gpu, gsvln, tmp_path):
    mock_gpu(is_available=False)
    status, stdout, _ = gsvln("doctor", "--data", tmp_path, "--no-forecast")
    assert status == 1
    assert "driver 580" in stdout


@pytest.mark.parametrize(
    ("cpu_capability", "float32_setting", "expected_dtype"),
    [
        ("avx512_bf16", "", torch.bfloat16),
        ("amx_bf16", "", torch.bfloat16),
        ("avx2", "", torch.float32),
        ("amx_bf16", "1", torch.float32),
    ],
)
def test_bfloat16_is_used_only_if_native_and_not_disabled(monkeypatch, cpu_capability, float32_setting, expected_dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", Mock(return_value={cpu_capability: True}))
    monkeypatch.setenv(devices.FLOAT32_ENV_VAR, float32_setting)
    with devices.enable_mixed_precision(devices.CPU):
        product = torch.eye(2) @ torch.eye(2)
    assert product.dtype == expected_dtype
