"""Torch modules that are nothing but their declared fields, so that they store as plain data."""

from annotationlib import Format, get_annotations
from typing import Any, ClassVar, Self, dataclass_transform

from torch import Tensor, nn


@dataclass_transform(kw_only_default=True, eq_default=False)
class Part(nn.Module):
    """A module built from keyword fields: tensors, modules, lists of modules or JSON values.

    A stored policy is a tree of parts, each named by its class's `tag`. Changing a tag or a field,
    or what one means, changes the stored format. A field that earlier formats lack has a default.
    """

    by_tag: ClassVar[dict[str, type[Part]]] = {}
    field_names: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[dict[str, Any]] = {}
    tag: ClassVar[str | None] = None

    def __init_subclass__(cls, tag: str | None = None) -> None:
        inherited = (name for base in cls.__bases__ for name in getattr(base, "field_names", ()))
        names = dict.fromkeys((*inherited, *get_annotations(cls, format=Format.STRING)))
        cls.field_names, cls.tag = tuple(names), tag
        own = {name: vars(cls)[name] for name in names if name in vars(cls)}
        cls.defaults = cls.defaults | own
        for name in own:  # A class's attribute would hide a buffer or a module.
            delattr(cls, name)
        if tag is not None:
            Part.by_tag[tag] = cls

    def __init__(self, **fields: Any) -> None:
        super().__init__()
        fields = self.defaults | fields
        if set(fields) != set(self.field_names):
            raise TypeError(f"{type(self).__name__} takes {self.field_names}, not {tuple(fields)}")
        for name, value in fields.items():
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            elif isinstance(value, list) and value and isinstance(value[0], nn.Module):
                setattr(self, name, nn.ModuleList(value))
            else:
                setattr(self, name, value)

    def but(self, **changes: Any) -> Self:
        """A part that shares all fields with this one, except for `changes`."""
        return type(self)(**{name: getattr(self, name) for name in self.field_names} | changes)
