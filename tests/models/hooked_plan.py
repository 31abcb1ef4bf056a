"""The planner of `tests.models.hooked_family`. It adds a third guidance branch, whose prompt is empty by default."""

from msgspec.structs import replace

from calotype.models import Parameter
from calotype.models import arguments as checks
from calotype.models.flux.plan import FluxPlanner

UNSET = object()  # a default that no message can carry


class HookedPlanner(FluxPlanner):
    family = "tests.models.hooked_family.HookedFlux"

    def parameters(self):
        return super().parameters() | {"third_prompt": Parameter(checks.text(100), UNSET)}

    def lay_out(self, call):
        if call.values["third_prompt"] is UNSET:
            call.values["third_prompt"] = ""
        return super().lay_out(call)

    def describe(self, call, arguments):
        branches = super().describe(call, arguments)
        if len(branches) == 2:
            negative = branches[1]
            prompt = replace(negative.prompt, text=call.values["third_prompt"])
            branches.append(replace(negative, prompt=prompt, pooled=replace(negative.pooled, text=prompt.text)))
        return branches


class MuddledPlanner(FluxPlanner):
    def default_steps(self):
        return UNSET
