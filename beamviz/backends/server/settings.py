"""Work out the settings of a search on a server, and refuse by name what the server cannot do."""

import math
import secrets
from collections.abc import Mapping
from typing import Any

from beamviz.backends.server.api import ServerApi
from beamviz.record.settings import PENALTIES, SAMPLER_OFF, Setting, Settings, check_values

#: The settings that the search applies itself, to the log-probabilities that the server gives.
_OWN = ("num_beams", "num_return_sequences", "max_new_tokens", "length_penalty", "early_stopping", "stop_strings")
_DEFAULTS = {"do_sample": False, "length_penalty": 1.0, "early_stopping": False, "max_new_tokens": 20}


def resolve(api: ServerApi, given: Mapping[str, Any], limit: Setting | None, *, has_server_defaults: bool) -> Settings:
    """Work out the value and the origin of each setting.

    Samples are always drawn under the server's defaults. Greedy decoding has its default penalties and stop strings
    only with `has_server_defaults`, as in a captured call. Beam search never does. `limit` is such a call's own limit.
    """
    given = check_values(given)
    given.pop("fast", None)  # there is only one path to a server
    _check_names(api, given)
    do_sample = bool(given.get("do_sample", limit is not None))  # a request samples unless its temperature is 0
    has_penalty = any(given.get(name) not in (None, SAMPLER_OFF[name]) for name in PENALTIES)
    merged = {"num_beams": Setting(1 if do_sample or has_penalty else 4, "beamviz")}
    merged["strategy"] = Setting("beam", "beamviz")
    merged |= {name: Setting(value, "default") for name, value in _DEFAULTS.items()}
    if limit is not None:
        merged |= {"max_new_tokens": limit, "do_sample": Setting(True, "server")}
    if do_sample or (has_server_defaults and given.get("num_beams") == 1):
        for name, value in (api.defaults or {}).items():
            if value != SAMPLER_OFF.get(name) and (do_sample or name in (*PENALTIES, "stop_strings")):
                merged[name] = Setting(value, "server")
    else:
        merged |= {name: Setting(SAMPLER_OFF[name], "beamviz") for name in api.hidden_penalties}
    for name, value in given.items():
        if value is not None or name in (*api.samplers, "stop_strings"):
            merged[name] = Setting(value, "caller")
    if do_sample and given.get("seed") is None:
        merged["seed"] = Setting(secrets.randbelow(2**31), "beamviz")
    settings = Settings(merged)
    _check_together(settings, has_penalty)
    return settings


def _check_names(api: ServerApi, given: Mapping[str, Any]) -> None:
    known = (*_OWN, "do_sample", "seed", *api.samplers)
    for name, value in given.items():
        if value is None:
            continue
        if name not in known:
            raise ValueError(f"{name} is not supported on {api.kind}. The settings there are: {', '.join(known)}.")
        if name in SAMPLER_OFF and (type(value) not in (int, float) or not math.isfinite(value)):
            raise ValueError(f"{name} must be a number, not {value!r:.60}.")


def _check_together(settings: Settings, has_penalty: bool) -> None:
    if settings.num_beams > 1 and (settings.do_sample or has_penalty):
        penalties = [name for name in PENALTIES if settings.value(name) not in (None, SAMPLER_OFF[name])]
        name = "do_sample" if settings.do_sample else penalties[0]
        raise ValueError(
            f"{name} needs num_beams=1 on a server, which applies it only to a text that it writes itself."
        )
    if settings.do_sample and settings.temperature == 0:
        raise ValueError("temperature=0 cannot be sampled from; set do_sample=False instead.")
    if (settings.seed or 0) >= 2**32 - 1:
        raise ValueError(f"seed must be below {2**32 - 1:,} on a server.")
    if (settings.returns or 1) > max(settings.num_beams, settings.samples):
        raise ValueError(f"num_return_sequences={settings.returns} is more than num_beams={settings.num_beams}.")
