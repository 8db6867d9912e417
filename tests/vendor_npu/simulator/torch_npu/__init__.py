"""A stand-in for torch-npu: a simulated `npu` device on the host's memory. Its device's name says so in every row.

It proves plumbing, layouts and masks as they are documented. It proves nothing about CANN's numerics or speed.
"""

from torch_npu import device, operators, profiler  # noqa: F401
from torch_npu.device import npu  # noqa: F401

__version__ = "2.13.0+simulated"
int4, hifloat8, float8_e5m2, float8_e4m3fn, float8_e8m0fnu = 285, 290, 291, 292, 293
float4_e2m1fn_x2, float4_e1m2fn_x2 = 296, 297
