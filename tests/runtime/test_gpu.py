"""The driver's library, its files and torch's answers are replaced by those of faulty hosts."""

import errno
import os
from unittest import mock

import pytest
import torch

from recipe.errors import RecipeError
from recipe.runtime import gpu
from recipe.training.trainer import build_trainer


@pytest.fixture(autouse=True)
def host_without_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(gpu, "DRIVER_LIBRARY", str(tmp_path / "libcuda.so.1"))
    monkeypatch.setattr(gpu, "DRIVER_VERSION_FILE", tmp_path / "version")
    monkeypatch.setattr(gpu, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(gpu, "PCI_DIRECTORY", tmp_path / "pci")


def add_pci_device(vendor_id="0x10de", device_class="0x030200"):
    (directory := gpu.PCI_DIRECTORY / f"{vendor_id}-{device_class}").mkdir(parents=True)
    (directory / "vendor").write_text(f"{vendor_id}\n")
    (directory / "class").write_text(f"{device_class}\n")


def load_kernel_module(version="550.54.15"):
    add_pci_device()
    gpu.DRIVER_VERSION_FILE.write_text(
        f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Tue Mar  5 22:23:56 UTC 2024\n"
        "GCC version:  gcc version 12.2.0\n"
    )


def install_driver(monkeypatch, version="550.54.15", cuda_version=12040, status=0):
    load_kernel_module(version)
    (gpu.DEVICE_DIRECTORY / "nvidia0").touch()
    monkeypatch.setattr(gpu, "_query_driver", lambda: (status, cuda_version))


def get_device_type(**options):
    return build_trainer(options, None).strategy.root_device.type


@pytest.mark.parametrize("accelerator", [None, "auto", "cuda", "gpu"])
def test_old_driver_stops_training(monkeypatch, accelerator):
    install_driver(monkeypatch)
    expected = r"550\.54\.15 supports CUDA 12\.4.*driver 580.*CUDA=12.*trainer\.accelerator=cpu"
    with pytest.raises(RecipeError, match=expected):
        get_device_type(accelerator=accelerator)
    assert get_device_type(accelerator="cpu") == "cpu"


@pytest.mark.parametrize("name", [None, "cuda:0"])
def test_old_driver_stops_inference(monkeypatch, name):
    install_driver(monkeypatch, "470.57.02", 11040)
    with pytest.raises(RecipeError, match="Update the driver, or use the CPU with --device cpu"):
        gpu.resolve_device(name, "--device cpu")
    assert gpu.resolve_device("cpu", "--device cpu") == torch.device("cpu")


def test_failed_initialization_names_the_status(monkeypatch):
    install_driver(monkeypatch, "580.65.06", 13000, status=803)
    with pytest.raises(RecipeError, match=r"580\.65\.06 \(cuInit returns 803\)"):
        get_device_type()


def test_cpu_build_of_torch_is_named(monkeypatch):
    install_driver(monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(RecipeError, match="built without CUDA"):
        get_device_type()


@pytest.mark.parametrize(
    "add_gpu",
    [
        add_pci_device,
        lambda: (gpu.DEVICE_DIRECTORY / "nvidia3").touch(),
        lambda: os.environ.update(SLURM_GPUS_ON_NODE="2"),
    ],
)
def test_gpu_without_driver_library_stops(add_gpu):
    add_gpu()
    with pytest.raises(RecipeError, match=r"libcuda\.so\.1.*not found.*580.*--nv"):
        get_device_type()


def test_host_without_nvidia_gpu_uses_the_cpu():
    add_pci_device(vendor_id="0x8086")
    add_pci_device(device_class="0x040300")  # NVIDIA audio
    assert get_device_type() == "cpu"


def test_container_that_was_given_no_gpu_uses_the_cpu():
    load_kernel_module()
    assert get_device_type() == "cpu"


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles"])
def test_gpus_hidden_by_variable_select_the_cpu(monkeypatch, value):
    install_driver(monkeypatch)
    os.environ["CUDA_VISIBLE_DEVICES"] = value
    assert get_device_type() == "cpu"


def test_gpu_of_another_job_differs_from_wrong_permissions(monkeypatch):
    install_driver(monkeypatch, "580.65.06", 13000, status=gpu.CUDA_ERROR_NO_DEVICE)
    with mock.patch.object(os, "open", side_effect=OSError(errno.EPERM, "")):
        assert gpu.select_default_device("") == "cpu"
    with (
        mock.patch.object(os, "open", side_effect=OSError(errno.EACCES, "")),
        pytest.raises(RecipeError, match="permissions of /dev/nvidia"),
    ):
        gpu.select_default_device("")


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        ("no kernel image is available", r"V100 has compute capability 7\.0.*sm_75.*CUDA=12"),
        ("devices are busy or unavailable", r"busy or unavailable\. Check nvidia-smi"),
    ],
)
def test_gpu_that_cannot_run_a_kernel_stops(monkeypatch, cause, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError(f"{cause}\nadvice")))
    with pytest.raises(RecipeError, match=expected):
        gpu.resolve_device(None, "--device cpu")
