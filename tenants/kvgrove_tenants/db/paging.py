"""Lists that are read a page at a time. A cursor holds the sort key of the last item seen."""

from collections.abc import Callable, Sequence
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from kvgrove_tenants.directory.names import is_name
from kvgrove_tenants.errors import InvalidField

Item = TypeVar("Item")


class PageQuery(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    cursor: Annotated[str, Meta(description="The `next_cursor` of the page before.")] = ""

    def after(self, is_key: Callable[[str], bool] = is_name) -> str:
        """The sort key in the cursor, or empty for the first page."""
        try:
            key = bytes.fromhex(self.cursor).decode()
        except ValueError:
            raise bad_cursor() from None
        if self.cursor and not is_key(key):
            raise bad_cursor()
        return key

    def after_number(self) -> int | None:
        key = self.after(lambda key: key.isdecimal() and len(key) < 19)
        return int(key) if key else None


class Page(Struct, Generic[Item], kw_only=True):
    object: Literal["list"] = "list"
    data: list[Item]
    has_more: bool = False
    next_cursor: str | None = None


def page_of(items: Sequence[Item], query: PageQuery, key: Callable[[Item], str]) -> Page[Item]:
    """One page of items, with the cursor of the next.

    `items` were fetched with a limit of one more than the query's.
    """
    data = list(items[: query.limit])
    if len(items) <= query.limit:
        return Page(data=data)
    return Page(data=data, has_more=True, next_cursor=key(data[-1]).encode().hex())


def bad_cursor() -> InvalidField:
    return InvalidField("cursor", "must be the `next_cursor` of an earlier page of this list")
