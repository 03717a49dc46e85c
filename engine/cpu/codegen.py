"""Turns LLVM IR into machine code.

llvmlite lets one thread at a time into LLVM, so more cores compile only in more processes. Those
run this file as a script, which imports nothing of Mokosh, and so starts in a tenth of a second.
"""

import functools
import json
import sys
from typing import IO, Any

Machine = tuple[str, str, str]  # the triple, the processor and its features


def object_code(text: str, machine: Machine) -> bytes:
    return bytes(target_machine(machine).emit_object(optimized(text, machine)))


def optimized(text: str, machine: Machine) -> Any:
    """The IR is written as it should run, so few passes are needed, and they are quick."""
    import llvmlite.binding as llvm

    known = target_machine(machine)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.verify()
    module.triple, module.data_layout = machine[0], str(known.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(known, llvm.create_pipeline_tuning_options()))
    return module


def new_target_machine(machine: Machine) -> Any:
    import llvmlite.binding as llvm

    triple, cpu, features = machine
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu,
        features=features,
        opt=2,
        reloc="static" if triple.startswith("x86_64") else "default",
        codemodel="jitdefault",
        jit=True,
    )


target_machine = functools.cache(new_target_machine)


def send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(b"%d\n%b" % (len(message), message))
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    """Raises ValueError if the other side has ended, or has written something else."""
    message = pipe.read(length := int(pipe.readline()))
    if len(message) != length:
        raise ValueError("the message is cut short")
    return message


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]  # the parent's, so that it has the same LLVM
    while True:
        source, *names = json.loads(receive(sys.stdin.buffer))
        send(sys.stdout.buffer, object_code(source, tuple(names)))
