// The async-groups in which a thread commits its copies, and later waits for them.
#pragma once

#include "state.h"

namespace ws {

class CopyGroups {
 public:
  static void commit(const Execution& exec);
  static void commit_bulk(const Execution& exec);
  static void wait(const Execution& exec);
  static void wait_bulk(const Execution& exec);
};

}  // namespace ws
