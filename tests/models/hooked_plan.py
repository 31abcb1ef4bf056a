"""The planner of `tests.models.hooked_family`. It adds a third guidance branch, which has an empty prompt."""

from msgspec.structs import replace

from calotype.models.flux.plan import FluxPlanner


class HookedPlanner(FluxPlanner):
    family = "tests.models.hooked_family.HookedFlux"

    def describe(self, call, arguments):
        branches = super().describe(call, arguments)
        if len(branches) == 2:
            negative = branches[1]
            branches.append(
                replace(negative, prompt=replace(negative.prompt, text=""), pooled=replace(negative.pooled, text=""))
            )
        return branches
