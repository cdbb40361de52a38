"""What the emulator raises."""


class MissingToolError(RuntimeError):
    """A compiler that the emulator needs is not installed."""


class CompileError(RuntimeError):
    """A kernel does not compile. The message has the compiler's log."""


class DialectError(CompileError):
    """A kernel breaks a rule of Metal's language that g++ does not know."""


class LaunchError(RuntimeError):
    """A kernel misbehaved while it ran."""
