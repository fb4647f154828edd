"""The `sdpa` executor and its operators."""

from thunder_sdpa.executor import sdpa_ex, sdpea_bwd, sdpea_gradfwd, sdpfa_bwd, sdpfa_gradfwd

__all__ = ["sdpa_ex", "sdpea_bwd", "sdpea_gradfwd", "sdpfa_bwd", "sdpfa_gradfwd"]
