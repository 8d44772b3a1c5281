"""The two commands in `benchmarks` that judge the layers on a GPU."""

import dataclasses

import pytest
from flax import nnx

from benchmarks import device_report
from benchmarks.flax_pairs import all_pairs
from benchmarks.hlo_traffic import traffic


def test_the_report_passes_right_layers_and_fails_a_wrong_one(capsys, monkeypatch):
    device_report.main(["--small", "Group norm|GRU"])
    report = capsys.readouterr().out
    assert "| Group norm |" in report and "| GRU |" in report and "All values agree" in report

    pair = next(all_pairs("Max pool", small=True))
    wrong = dataclasses.replace(pair, ours=nnx.Sequential(pair.ours, lambda y: 1.01 * y))
    monkeypatch.setattr(device_report, "all_pairs", lambda pattern, small: [wrong])
    with pytest.raises(SystemExit, match=r"differ from Flax's.*Max pool"):
        device_report.main([])


HLO = """
%take (all: f32[10,8], at: s32[]) -> f32[1,8] {
  %all = f32[10,8]{1,0} parameter(0)
  %at = s32[] parameter(1)
  ROOT %row = f32[1,8]{1,0} dynamic-slice(%all, %at, %at), dynamic_slice_sizes={1,8}
}

%step (state: (s32[], f32[10,8])) -> (s32[], f32[10,8]) {
  %state = (s32[], f32[10,8]{1,0}) parameter(0)
  %i = s32[] get-tuple-element(%state), index=0
  %rows = f32[10,8]{1,0} get-tuple-element(%state), index=1
  %taken = f32[1,8]{1,0} fusion(%rows, %i), kind=kLoop, calls=%take
}

ENTRY %main (x: bf16[10,8]) -> f32[10,8] {
  %x = bf16[10,8]{1,0} parameter(0)
  %product = (f32[10,8]{1,0}, s8[4096]{0}) custom-call(%x), custom_call_target="gemm"
  %loop = (s32[], f32[10,8]{1,0}) while(%product), body=%step, c={"known_trip_count":{"n":"10"}}
}
"""


def test_traffic_counts_a_slice_for_each_trip_and_no_workspace():
    assert traffic(HLO) == (160 + 320) + 10 * (32 + 4 + 32)
