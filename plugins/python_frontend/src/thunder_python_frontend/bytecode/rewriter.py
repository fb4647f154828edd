"""Rewrite a code object so that whatever can touch external state goes through a hook.

CPython still runs control flow, exceptions and generators. Every replacement leaves the stack as the
original instruction would, so the exception table stays valid. This is the only module that knows
bytecode, and it needs no PyTorch.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from bytecode import Bytecode, FreeVar, Instr
from bytecode.instr import InstrLocation

from thunder_python_frontend.bytecode.sites import NULL, CallSite, GlobalSite, HookFinder, Site

VERSION = sys.version_info[:2]

SUBSCRIPT = 26  # the argument of BINARY_OP that replaces BINARY_SUBSCR from Python 3.14
EXTRA_STACK = 6

# Indexed by the argument of BINARY_OP; the in-place forms follow in the same order.
ARITHMETIC = (
    *("add", "and", "floordiv", "lshift", "matmul", "mul", "mod"),
    *("or", "pow", "rshift", "sub", "truediv", "xor"),
)
FORMAT_CONVERSIONS = ("", "s", "r", "a")

# Instructions that touch only the frame's own variables and stack, or objects that a hook has prepared.
HARMLESS = frozenset(
    """
    BUILD_LIST BUILD_SLICE BUILD_TUPLE BUILD_CONST_KEY_MAP CHECK_EXC_MATCH CHECK_EG_MATCH CLEANUP_THROW COPY
    COPY_FREE_VARS DELETE_FAST END_FOR END_SEND FOR_ITER JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD
    LIST_APPEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_FAST
    LOAD_FAST_AND_CLEAR LOAD_FAST_CHECK LOAD_SMALL_INT MAKE_CELL MAKE_FUNCTION MATCH_MAPPING MATCH_SEQUENCE NOP
    NOT_TAKEN POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE
    POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_TOP PREP_RERAISE_STAR PUSH_EXC_INFO
    RERAISE RESUME RETURN_CONST RETURN_GENERATOR RETURN_VALUE SEND SET_FUNCTION_ATTRIBUTE STORE_FAST SWAP
    WITH_EXCEPT_START YIELD_VALUE CALL_INTRINSIC_2
    """.split()  # noqa: SIM905
)
HARMLESS_INTRINSICS = frozenset({"INTRINSIC_STOPITERATION_ERROR", "INTRINSIC_LIST_TO_TUPLE"})

# Instructions that a hook replaces outright: its name, how many operands it pops, and constant arguments.
REPLACED: dict[str, tuple[Any, ...]] = {
    "BINARY_SUBSCR": ("get_item", 2),
    "UNARY_NEGATIVE": ("unary", 1, "neg"),
    "UNARY_POSITIVE": ("unary", 1, "pos"),
    "UNARY_INVERT": ("unary", 1, "invert"),
    "TO_BOOL": ("truth", 1),
    "FORMAT_SIMPLE": ("format_value", 1),
    "FORMAT_WITH_SPEC": ("format_value", 2),
}

# Instructions that stay, after a hook has turned the top of the stack into something safe for them.
PREPARED = {
    **dict.fromkeys(("GET_ITER", "GET_YIELD_FROM_ITER", "LIST_EXTEND", "UNPACK_SEQUENCE", "UNPACK_EX"), "iterate"),
    **dict.fromkeys(("DICT_MERGE", "DICT_UPDATE"), "as_dict"),
    **dict.fromkeys(("POP_JUMP_FORWARD_IF_TRUE", "POP_JUMP_FORWARD_IF_FALSE", "UNARY_NOT"), "truth"),
    **dict.fromkeys(("POP_JUMP_BACKWARD_IF_TRUE", "POP_JUMP_BACKWARD_IF_FALSE"), "truth"),
    **dict.fromkeys(("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE"), "truth"),
    "SET_ADD": "as_key",
    "SET_UPDATE": "as_keys",
}

# Instructions whose result is worth naming after the variable that it is stored in.
COMPUTING = frozenset({"CALL", "CALL_KW", "CALL_FUNCTION_EX", "BINARY_OP", "BINARY_SUBSCR", "COMPARE_OP", "LOAD_ATTR"})

SUPERINSTRUCTIONS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}

UNSUPPORTED = {
    "LOAD_BUILD_CLASS": "a class definition",
    "GET_AWAITABLE": "await",
    "BEFORE_ASYNC_WITH": "async with",
    "GET_AITER": "async for",
}


def rewrite_everything(code: CodeType, find_hooks: HookFinder) -> CodeType:
    """Hook every instruction that can read or write an object. Nested functions stay as they are."""
    return FullRewriter(code, find_hooks).rewrite()


def rewrite_calls(code: CodeType, find_hooks: HookFinder) -> CodeType:
    """Hook calls only."""
    return CallRewriter(code, find_hooks).rewrite()


def make_twin(function: FunctionType, code: CodeType) -> FunctionType:
    """Make a function that runs `code` with the globals, defaults and cells of `function`."""
    twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__qualname__ = function.__qualname__
    return twin


class CallRewriter:
    """Hooks calls. A method named after an instruction emits its replacement."""

    def __init__(self, code: CodeType, find_hooks: HookFinder) -> None:
        self.code = code
        self.find_hooks = find_hooks
        self.output: list[Any] = []
        self.location = InstrLocation(code.co_firstlineno, code.co_firstlineno, None, None)
        self.keyword_names: tuple[str, ...] = ()

    def rewrite(self) -> CodeType:
        """Give the rewritten code."""
        bytecode = Bytecode.from_code(self.code, conserve_exception_block_stackdepth=True)
        for item in simplified(bytecode):
            if not isinstance(item, Instr):
                self.output.append(item)
                continue
            if item.lineno is not None:
                # No columns: `bytecode` writes a corrupt line table for some of them.
                self.location = InstrLocation(item.lineno, item.lineno, None, None)
            item.location = self.location
            self.translate(item)
        bytecode[:] = self.output
        return bytecode.to_code(stacksize=self.code.co_stacksize + EXTRA_STACK, compute_exception_stack_depths=False)

    def translate(self, instruction: Instr) -> None:
        """Emit what takes the place of one instruction."""
        getattr(self, instruction.name, self.keep)(instruction)

    def keep(self, instruction: Instr) -> None:
        """Emit an instruction as it is."""
        self.output.append(instruction)

    def emit(self, name: str, *argument: Any) -> None:
        """Emit a new instruction on the current line."""
        self.output.append(Instr(name, *argument, location=self.location))

    def hook(self, name: str, operands: int, *constants: Any, kind: type[Site] = Site) -> None:
        """Pop `operands` values and push what the hook returns for them and `constants`."""
        self.emit("BUILD_TUPLE", operands)
        self.emit("LOAD_CONST", kind(self.find_hooks, name, constants, self.code, self.location.lineno or 0))
        self.emit("SWAP", 2)
        if VERSION >= (3, 14):
            self.emit("BINARY_OP", SUBSCRIPT)
        else:
            self.emit("BINARY_SUBSCR")

    def hook_call(self, name: str, operands: int) -> None:
        """Pop a call's operands, and call what the hook prepares from them."""
        self.hook(name, operands, *self.keyword_names, kind=CallSite)
        self.keyword_names = ()
        self.emit("PUSH_NULL")
        if VERSION < (3, 13):
            self.emit("SWAP", 2)
        if VERSION < (3, 12):
            self.emit("PRECALL", 0)
        self.emit("CALL", 0)

    def push_null_if(self, needed: bool) -> None:
        """Push the marker that stands for the null pointer of a call."""
        # A call site drops the marker wherever it is, so its place among the first two operands is free.
        if needed:
            self.emit("LOAD_CONST", NULL)

    def load_global(self, name: str) -> None:
        """Push a global."""
        self.emit("LOAD_GLOBAL", (False, name))

    def load_attribute(self, name: str) -> None:
        """Replace the top of the stack with its attribute."""
        self.emit("LOAD_ATTR", (False, name) if VERSION >= (3, 12) else name)

    def load_super_attribute(self, name: str, has_arguments: bool) -> None:
        """Replace `super` and its two arguments with an attribute of their result."""
        self.emit("LOAD_SUPER_ATTR", (False, has_arguments, name))

    def PUSH_NULL(self, instruction: Instr) -> None:
        self.push_null_if(True)

    def LOAD_GLOBAL(self, instruction: Any) -> None:
        for_call, name = instruction.arg
        # The callable may be an attribute of this global, so the order matters here.
        self.push_null_if(for_call and VERSION < (3, 13))
        self.load_global(name)
        self.push_null_if(for_call and VERSION >= (3, 13))

    def LOAD_ATTR(self, instruction: Any) -> None:
        for_call, name = instruction.arg if VERSION >= (3, 12) else (False, instruction.arg)
        self.load_attribute(name)
        self.push_null_if(for_call)

    def LOAD_METHOD(self, instruction: Any) -> None:
        self.load_attribute(instruction.arg)
        self.push_null_if(True)

    def LOAD_SUPER_ATTR(self, instruction: Any) -> None:
        for_call, has_arguments, name = instruction.arg
        self.load_super_attribute(name, has_arguments)
        self.push_null_if(for_call)

    def LOAD_SPECIAL(self, instruction: Any) -> None:
        # The method of a context manager may be called by WITH_EXCEPT_START, which knows no marker.
        self.hook("load_special", 1, ("__enter__", "__exit__", "__aenter__", "__aexit__")[instruction.arg])
        self.push_null_if(True)

    def KW_NAMES(self, instruction: Any) -> None:
        self.keyword_names = instruction.arg

    def PRECALL(self, instruction: Instr) -> None:
        pass

    def CALL(self, instruction: Any) -> None:
        self.hook_call("call", instruction.arg + 2)

    def CALL_KW(self, instruction: Any) -> None:
        self.hook_call("call_with_names", instruction.arg + 3)

    def CALL_FUNCTION_EX(self, instruction: Any) -> None:
        has_keywords = VERSION >= (3, 14) or instruction.arg & 1
        self.hook_call("call_starred", 4 if has_keywords else 3)


class FullRewriter(CallRewriter):
    """Hooks everything that is not known to be harmless."""

    def __init__(self, code: CodeType, find_hooks: HookFinder) -> None:
        super().__init__(code, find_hooks)
        self.fresh_results = 0

    def translate(self, instruction: Instr) -> None:
        """Emit what takes the place of one instruction, and a hook that names each fresh result."""
        name = instruction.name
        if name == "STORE_FAST" and self.fresh_results:
            self.fresh_results -= 1
            self.hook("name_value", 1, instruction.arg)
        elif name == "UNPACK_SEQUENCE":
            self.fresh_results = int(instruction.arg)  # type: ignore[arg-type]
        else:
            self.fresh_results = int(name in COMPUTING)

        if name in HARMLESS:
            self.keep(instruction)
        elif name in REPLACED:
            self.hook(*REPLACED[name])
        elif name in PREPARED:
            self.hook(PREPARED[name], 1)
            self.keep(instruction)
        else:
            getattr(self, name, self.unsupported)(instruction)

    def unsupported(self, instruction: Instr) -> None:
        """Emit a hook that reports the instruction as unsupported."""
        self.statement("unsupported", 0, UNSUPPORTED.get(instruction.name, f"the instruction {instruction.name}"))
        self.keep(instruction)

    def statement(self, name: str, operands: int, *constants: Any, kind: type[Site] = Site) -> None:
        """Emit a hook whose result is dropped."""
        self.hook(name, operands, *constants, kind=kind)
        self.emit("POP_TOP")

    def negate_if(self, needed: int) -> None:
        """Negate the top of the stack, for `is not` and `not in`."""
        if needed:
            self.emit("UNARY_NOT")

    # Variables

    def load_global(self, name: str) -> None:
        """Push what the hook gives for a global."""
        self.hook("load_global", 0, name, kind=GlobalSite)

    def STORE_GLOBAL(self, instruction: Instr) -> None:
        self.statement("store_global", 1, instruction.arg, kind=GlobalSite)

    def DELETE_GLOBAL(self, instruction: Instr) -> None:
        self.statement("delete_global", 0, instruction.arg, kind=GlobalSite)

    def is_own_cell(self, instruction: Instr) -> bool:
        """Keep an access to a cell of this frame, or else push the cell for a hook."""
        if not isinstance(instruction.arg, FreeVar):
            self.keep(instruction)
            return True
        self.emit("LOAD_FAST" if VERSION >= (3, 13) else "LOAD_CLOSURE", instruction.arg)
        return False

    def LOAD_DEREF(self, instruction: Any) -> None:
        if not self.is_own_cell(instruction):
            self.hook("load_cell", 1, instruction.arg.name)

    def STORE_DEREF(self, instruction: Instr) -> None:
        if not self.is_own_cell(instruction):
            self.statement("store_cell", 2)

    def DELETE_DEREF(self, instruction: Instr) -> None:
        if not self.is_own_cell(instruction):
            self.statement("delete_cell", 1)

    def IMPORT_NAME(self, instruction: Instr) -> None:
        self.hook("import_module", 2, instruction.arg, kind=GlobalSite)

    def IMPORT_FROM(self, instruction: Instr) -> None:
        self.emit("COPY", 1)
        self.hook("import_from", 1, instruction.arg)

    # Attributes and items

    def load_attribute(self, name: str) -> None:
        """Replace the top of the stack with what the hook gives for its attribute."""
        self.hook("get_attribute", 1, name)

    def load_super_attribute(self, name: str, has_arguments: bool) -> None:
        """Make the `super` object through a hook, and read its attribute."""
        self.hook("make_super", 3)
        self.load_attribute(name)

    def STORE_ATTR(self, instruction: Instr) -> None:
        self.statement("store_attribute", 2, instruction.arg)

    def DELETE_ATTR(self, instruction: Instr) -> None:
        self.statement("delete_attribute", 1, instruction.arg)

    def STORE_SUBSCR(self, instruction: Instr) -> None:
        self.statement("store_item", 3)

    def DELETE_SUBSCR(self, instruction: Instr) -> None:
        self.statement("delete_item", 2)

    def BINARY_SLICE(self, instruction: Instr) -> None:
        self.emit("BUILD_SLICE", 2)
        self.hook("get_item", 2)

    def STORE_SLICE(self, instruction: Instr) -> None:
        self.emit("BUILD_SLICE", 2)
        self.statement("store_item", 3)

    # Operators

    def BINARY_OP(self, instruction: Any) -> None:
        if instruction.arg == SUBSCRIPT:
            self.hook("get_item", 2)
            return
        in_place, index = divmod(instruction.arg, len(ARITHMETIC))
        self.hook("in_place" if in_place else "binary", 2, ARITHMETIC[index])

    def COMPARE_OP(self, instruction: Any) -> None:
        name, _, cast = instruction.arg.name.lower().partition("_")
        self.hook("compare", 2, name)
        if cast:
            self.hook("truth", 1)

    def IS_OP(self, instruction: Any) -> None:
        self.hook("is_same", 2)
        self.negate_if(instruction.arg)

    def CONTAINS_OP(self, instruction: Any) -> None:
        self.hook("is_in", 2)
        self.negate_if(instruction.arg)

    def CALL_INTRINSIC_1(self, instruction: Any) -> None:
        if instruction.arg.name == "INTRINSIC_UNARY_POSITIVE":
            self.hook("unary", 1, "pos")
        elif instruction.arg.name in HARMLESS_INTRINSICS:
            self.keep(instruction)
        else:
            self.unsupported(instruction)

    def JUMP_IF_TRUE_OR_POP(self, instruction: Instr) -> None:
        self.emit("COPY", 1)
        self.hook("truth", 1)
        self.emit("POP_JUMP_FORWARD_IF_" + ("TRUE" if "TRUE" in instruction.name else "FALSE"), instruction.arg)
        self.emit("POP_TOP")

    JUMP_IF_FALSE_OR_POP = JUMP_IF_TRUE_OR_POP

    # Displays and formatting

    def BUILD_MAP(self, instruction: Any) -> None:
        if instruction.arg:
            self.hook("build_dict", 2 * instruction.arg)
        else:
            self.keep(instruction)

    def MAP_ADD(self, instruction: Instr) -> None:
        self.emit("SWAP", 2)
        self.hook("as_key", 1)
        self.emit("SWAP", 2)
        self.keep(instruction)

    def BUILD_SET(self, instruction: Any) -> None:
        self.hook("build_set", instruction.arg)

    def BUILD_STRING(self, instruction: Any) -> None:
        self.hook("build_string", instruction.arg)

    def CONVERT_VALUE(self, instruction: Any) -> None:
        self.hook("convert_value", 1, FORMAT_CONVERSIONS[instruction.arg])

    def FORMAT_VALUE(self, instruction: Any) -> None:
        has_spec, conversion = divmod(instruction.arg, 4)
        if conversion:
            if has_spec:
                self.emit("SWAP", 2)
            self.hook("convert_value", 1, FORMAT_CONVERSIONS[conversion])
            if has_spec:
                self.emit("SWAP", 2)
        self.hook("format_value", 1 + has_spec)

    # Statements

    def BEFORE_WITH(self, instruction: Instr) -> None:
        self.hook("enter_context", 1)
        self.emit("UNPACK_SEQUENCE", 2)

    def RAISE_VARARGS(self, instruction: Instr) -> None:
        if instruction.arg == 2:
            self.emit("SWAP", 2)
            self.hook("as_exception", 1)
            self.emit("SWAP", 2)
        if instruction.arg:
            self.hook("as_exception", 1)
        self.keep(instruction)

    def GET_LEN(self, instruction: Instr) -> None:
        self.emit("COPY", 1)
        self.hook("length", 1)

    def MATCH_CLASS(self, instruction: Instr) -> None:
        self.hook("match_class", 3, instruction.arg)

    def MATCH_KEYS(self, instruction: Instr) -> None:
        self.emit("COPY", 2)
        self.emit("COPY", 2)
        self.hook("match_keys", 2)


def simplified(bytecode: Bytecode) -> Iterator[Any]:
    """Yield the instructions and labels, with the interpreter's fused and borrowing loads spelled out."""
    for item in bytecode:
        if not isinstance(item, Instr):
            yield item
        elif item.name in SUPERINSTRUCTIONS:
            variables: Any = item.arg
            for name, variable in zip(SUPERINSTRUCTIONS[item.name], variables):
                yield Instr(name, variable, location=item.location)
        elif item.name == "LOAD_FAST_BORROW":
            yield Instr("LOAD_FAST", item.arg, location=item.location)
        else:
            yield item


def instructions_on_line(code: CodeType, lineno: int) -> list[dis.Instruction]:
    """List the instructions that one line of source compiles to."""
    return [i for i in dis.get_instructions(code) if i.positions and i.positions.lineno == lineno]
