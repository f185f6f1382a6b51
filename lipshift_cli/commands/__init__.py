"""One module a command: its docstring is the help, `add_arguments` declares its flags, and `run` runs it.

`--help` imports all of them, so they import `timm_lipshift` only inside their functions.
"""

from . import attack, calibrate, certify, demo, doctor, export, generate, push, report, sweep, train, verify

COMMANDS = {
    command.__name__.rpartition(".")[2]: command
    for command in (
        train,
        certify,
        verify,
        attack,
        report,
        calibrate,
        push,
        export,
        generate,
        sweep,
        demo,
        doctor,
    )
}
