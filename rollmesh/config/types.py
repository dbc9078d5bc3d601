"""Types that keys of several tables have."""

from typing import Annotated

from pydantic import Field

Count = Annotated[int, Field(ge=1, lt=2**31)]
Natural = Annotated[int, Field(ge=0, lt=2**31)]
Ranks = Annotated[int, Field(ge=1, le=2**16)]
Text = Annotated[str, Field(min_length=1)]
Paths = Text | Annotated[tuple[Text, ...], Field(min_length=1)]
