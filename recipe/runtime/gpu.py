"""Select the default device, and stop if this process has an NVIDIA GPU that torch cannot use."""

import ctypes
import errno
import os
import re
from pathlib import Path

import torch

from recipe.errors import RecipeError

DEVICE_DIRECTORY = Path("/dev")
PCI_DIRECTORY = Path("/sys/bus/pci/devices")
DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")
DRIVER_LIBRARY = "libcuda.so.1"
MIN_DRIVER_VERSIONS = {12: 525, 13: 580}  # by the major version of CUDA
CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE = 34, 100  # cuda.h
NVIDIA_VENDOR_ID, DISPLAY_CLASS_PREFIX = "0x10de", "0x03"
CUDA_12_REMEDY = "install torch for CUDA 12 (in the image, --build-arg CUDA=12)"


def _query_driver() -> tuple[int, int] | None:
    """Return the status of `cuInit` and the driver's CUDA version, or None without its library."""
    try:
        library = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return library.cuInit(0), version.value


def _is_device_assigned(device_file: Path) -> bool:
    """A cgroup denies the GPUs of other jobs with EPERM. Wrong file permissions give EACCES."""
    try:
        os.close(os.open(device_file, os.O_RDONLY))
    except OSError as error:
        return error.errno != errno.EPERM
    return True


def _is_nvidia_gpu(pci_device: Path) -> bool:
    vendor_id, device_class = ((pci_device / name).read_text() for name in ("vendor", "class"))
    return vendor_id.strip() == NVIDIA_VENDOR_ID and device_class.startswith(DISPLAY_CLASS_PREFIX)


def _read_driver_version() -> str | None:
    """Return the version of the loaded kernel module."""
    text = DRIVER_VERSION_FILE.read_text() if DRIVER_VERSION_FILE.exists() else ""
    return next(iter(re.findall(r"\b\d{3,}\.\d+(?:\.\d+)?", text)), None)


def _has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # the last is Slurm's
        return False
    status, _ = _query_driver() or (CUDA_ERROR_NO_DEVICE, 0)
    return (
        status not in (CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY)
        or os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
        or any(map(_is_device_assigned, DEVICE_DIRECTORY.glob("nvidia[0-9]*")))
        # With the module loaded, a GPU without a device file was not given to this container.
        or (not _read_driver_version() and any(map(_is_nvidia_gpu, PCI_DIRECTORY.glob("*"))))
    )


def _describe_driver_fault() -> str:
    """Return why `torch.cuda.is_available()` is false, and the remedy."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch"
    cuda_major = int(torch.version.cuda.split(".")[0])
    min_driver = MIN_DRIVER_VERSIONS.get(cuda_major, f"for CUDA {cuda_major}")
    requirement = f"torch for CUDA {torch.version.cuda} needs driver {min_driver} or newer"
    driver_version, driver_state = _read_driver_version(), _query_driver()
    driver = f"the NVIDIA driver {driver_version}" if driver_version else "the NVIDIA driver"
    status, encoded_version = driver_state or (CUDA_ERROR_STUB_LIBRARY, 0)
    if status == CUDA_ERROR_STUB_LIBRARY:
        return (
            f"{DRIVER_LIBRARY} of {driver} was not found, and {requirement}. "
            "Install the driver (in Apptainer, pass --nv)"
        )
    driver_major, driver_minor = divmod(encoded_version // 10, 100)
    if driver_major < cuda_major:
        alternative = f", {CUDA_12_REMEDY}" if driver_major == 12 else ""
        return (
            f"{driver} supports CUDA {driver_major}.{driver_minor}, but {requirement}. "
            f"Update the driver{alternative}"
        )
    return (
        f"CUDA does not initialise with {driver} (cuInit returns {status}); {requirement}. "
        "Check nvidia-smi, CUDA_VISIBLE_DEVICES and the permissions of /dev/nvidia*"
    )


def select_default_device(cpu_option: str) -> str:
    """Return "cuda", or "cpu" if there is no GPU. `cpu_option` is how a user selects the CPU."""
    if torch.cuda.is_available():
        return "cuda"
    if _has_gpu():
        raise RecipeError(
            f"cannot use the GPU: {_describe_driver_fault()}, or use the CPU with {cpu_option}"
        )
    return "cpu"


def check_gpu_kernels(device: torch.device, cpu_option: str) -> None:
    """Run one kernel on `device`. It fails on a GPU that is busy, or that torch has no code for."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        remedy = "Check nvidia-smi"
        if "no kernel image" in cause:
            capability = torch.cuda.get_device_capability(device)
            cause = (
                f"{torch.cuda.get_device_name(device)} has compute capability "
                f"{capability[0]}.{capability[1]}, but torch for CUDA {torch.version.cuda} has "
                f"kernels for {', '.join(torch.cuda.get_arch_list())}"
            )
            remedy = f"To use it, {CUDA_12_REMEDY if capability < (7, 5) else 'update torch'}"
        raise RecipeError(
            f"cannot use {device} with NVIDIA driver {_read_driver_version() or '(unknown)'}: "
            f"{cause}. {remedy}, or use the CPU with {cpu_option}"
        ) from None


def resolve_device(name: str | None, cpu_option: str) -> torch.device:
    """Return the device `name`, or by default the GPU if there is one. A GPU must be usable."""
    device = torch.device(name or select_default_device(cpu_option))
    if device.type == "cuda" and select_default_device(cpu_option) == "cuda":
        check_gpu_kernels(device, cpu_option)
    return device
