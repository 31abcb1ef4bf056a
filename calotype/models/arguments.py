"""The argument checks, for planners outside the package."""

from calotype.inputs.arguments import Check, Parameter, boolean, choice, integer, list_of, number, refuse, size, text

__all__ = ["Check", "Parameter", "boolean", "choice", "integer", "list_of", "number", "refuse", "size", "text"]
