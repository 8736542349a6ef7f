// The columns of the table in operations.inc.
#pragma once

#include <span>

#include "program.h"

namespace ws {

enum class Issue : u8 {
  Lanes,     // the handler gets the active lanes at once, and they go on
  MayLag,    // like Lanes, but Stragglers may stop the warp first
  EachLane,  // it gets them one at a time
  Warp,      // it gets all 32, once the warp has converged
  Retries,   // like Warp, but it may return false, and then gets them again once memory has changed
  Stops,     // it gets the active lanes, and must park them wherever they go on or wait
  Branch,    // the interpreter moves the lanes itself
};

enum Trait : u8 {
  kEndsRun = 1,   // it may branch, wait or start something, so the timing model moves no instruction across it
  kSyncs = 2,     // the interpreter adds an entry of the kind Other for it to the trace
  kAccesses = 4,  // the trace has an entry for its access to memory
  kStores = 8,    // it writes memory, so the coverage gate wants it reached
  kRecords = 16,  // its handler adds entries of other kinds to the trace
};

// A PTX instruction that needs no rule of its own. As in the manual, a modifier in braces is optional.
struct Syntax {
  const char* opcode = nullptr;
  // A letter an operand: those of AluForm, and s for an address in shared or tensor memory.
  const char *results = "", *sources = "";
};

// One or the other.
struct Operands {
  bool (*fit)(const Instr&);
  Syntax syntax;
};

struct Operation {
  Op op;
  const char* name;
  u8 traits;
  Operands operands;
};

std::span<const Operation> operations();

// Throws std::invalid_argument unless every instruction is safe to execute.
void validate(const Kernel& kernel);

}  // namespace ws
