#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "machine.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace ws;

namespace {

std::vector<u8> to_vector(const nb::bytes& bytes) {
  const u8* data = static_cast<const u8*>(bytes.data());
  return {data, data + bytes.size()};
}

template <class T>
nb::bytes to_bytes(const std::vector<T>& items) { return nb::bytes(items.data(), items.size() * sizeof(T)); }

// Registers an enum whose values count from 0, given their names in order.
template <class E>
void bind_enum(nb::module_& m, const char* name, E last, std::initializer_list<const char*> names) {
  if (names.size() != size_t(last) + 1) throw std::logic_error(std::string("the names do not match enum ") + name);
  nb::enum_<E> type(m, name, nb::is_arithmetic());
  int value = 0;
  for (const char* member : names) type.value(member, E(value++));
}

void bind_program(nb::module_& m) {
  bind_enum(m, "Op", Op::GridWait, {"Alu", "Special", "Load", "Store", "Atomic", "CopyAsync", "CommitAsync", "WaitAsync",
      "Fence", "ProxyFence", "InitFence", "LoadReduce", "BarrierInit", "BarrierInval", "Arrive", "StoreAsync", "BulkCopy",
      "TensorCopy", "CommitBulk", "WaitBulk", "TensorMma", "TensorFill", "TensorRelease", "Branch", "Nop", "Trap",
      "Unknown", "GridTrigger", "LoadMatrix", "StoreMatrix", "MoveMatrix", "Mma", "TensorAlloc", "TensorFree",
      "TensorSeal", "TensorLoad", "TensorStore", "TensorWait", "Exit", "Collective", "Barrier", "ClusterArrive",
      "ClusterWait", "PhaseWait", "GridWait"});
  bind_enum(m, "Arrival", Arrival::AfterMma, {"Plain", "Drop", "CompleteBytes", "AfterCopies", "AfterCopiesCounted", "AfterMma"});
  // Named as in PTX, so that the lowering can look them up.
  bind_enum(m, "Special", Special::LanemaskGe, {"tid.x", "tid.y", "tid.z", "ntid.x", "ntid.y", "ntid.z", "ctaid.x",
      "ctaid.y", "ctaid.z", "nctaid.x", "nctaid.y", "nctaid.z", "clusterid.x", "clusterid.y", "clusterid.z",
      "nclusterid.x", "nclusterid.y", "nclusterid.z", "cluster_ctaid.x", "cluster_ctaid.y", "cluster_ctaid.z",
      "cluster_nctaid.x", "cluster_nctaid.y", "cluster_nctaid.z", "cluster_ctarank", "cluster_nctarank", "laneid",
      "warpid", "smid", "nsmid", "dynamic_smem_size", "clock", "activemask", "lanemask_eq", "lanemask_lt",
      "lanemask_le", "lanemask_gt", "lanemask_ge"});
  bind_enum(m, "Collective", Collective::ReduxMaxF32, {"bar.warp", "shfl.up.b32", "shfl.down.b32", "shfl.bfly.b32",
      "shfl.idx.b32", "vote.all.pred", "vote.any.pred", "vote.uni.pred", "vote.ballot.b32", "match.any.b32",
      "match.all.b32", "elect", "redux.add.u32", "redux.min.u32", "redux.max.u32", "redux.min.s32", "redux.max.s32",
      "redux.and.b32", "redux.or.b32", "redux.xor.b32", "redux.min.f32", "redux.max.f32"});
  bind_enum(m, "Number", Number::E2m1, {"f16", "bf16", "tf32", "e4m3", "e5m2", "e2m3", "e3m2", "e2m1"});
  bind_enum(m, "MmaKind", MmaKind::Mxf4Block16, {"f16", "tf32", "f8f6f4", "mxf8f6f4", "mxf4", "mxf4.block16"});
  bind_enum(m, "TensorShape", TensorShape::S16x32x2, {"32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"});
  bind_enum(m, "FillShape", FillShape::S32x128, {"128x256b", "128x128b", "64x128b.warpx2::02_13", "64x128b.warpx2::01_23", "32x128b.warpx4"});
  bind_enum(m, "BarrierMode", BarrierMode::Or, {"sync", "arrive", "popc", "and", "or"});
  bind_enum(m, "Space", Space::Const, {"generic", "global", "shared", "shared::cluster", "local", "param", "const"});
  bind_enum(m, "Scope", Scope::Sys, {"weak", "cta", "cluster", "gpu", "sys"});

  const std::pair<const char*, u64> constants[] = {
      {"ACQUIRE", kAcquire}, {"RELEASE", kRelease}, {"SIGNED", kSigned}, {"NON_COHERENT", kNonCoherent},
      {"FLUSH", kFlush}, {"SATURATE", kSaturate}, {"ALIGNED", kAligned}, {"NEGATE_GUARD", kNegateGuard},
      {"LEADER", kLeader}, {"MULTIMEM", kMultimem}, {"TRANSPOSED", kTransposed}, {"BLOCKS", kBlocks},
      {"REDUCES", kReduces}, {"MANY_BLOCKS", kManyBlocks}, {"WIDE_SUM", kWideSum}, {"TENSOR_A", kTensorA},
      {"READ_ONLY", kReadOnly}, {"UNWRITTEN", kUnwritten}, {"PRODUCED", kProduced},
      {"SCRATCH", kScratch}, {"SETTLED", kSettled}, {"WINDOW_SHIFT", kWindowShift}, {"SHARED_WINDOW", kSharedWindow},
      {"LOCAL_WINDOW", kLocalWindow}, {"PARAM_WINDOW", kParamWindow}, {"CONST_WINDOW", kConstWindow},
      {"SHARED_BASE", kSharedBase}, {"LAUNCH_SHIFT", TraceEntry::kLaunchShift}};
  for (const auto& [name, value] : constants) m.attr(name) = value;

  m.def("alu_forms", [] {
    nb::list forms;
    for (const AluForm& form : alu_forms()) forms.append(nb::make_tuple(form.name, form.results, form.sources));
    return forms;
  });
  m.def("atomic_forms", [] {
    nb::list forms;
    for (const AtomicForm& form : atomic_forms()) forms.append(nb::make_tuple(form.name, form.width, form.operands));
    return forms;
  });

  nb::class_<Kernel>(m, "Kernel")
      .def("__init__", [](Kernel* self, const std::vector<u32>& constants, std::vector<Slot> undefined,
                          const nb::bytes& module_data, u32 slots, u32 static_shared, u32 local_bytes) {
        new (self) Kernel{{}, std::vector<Lanes>(constants.size()), std::move(undefined), to_vector(module_data),
                          slots, static_shared, local_bytes};
        for (size_t i = 0; i < constants.size(); ++i) std::ranges::fill(self->constants[i].v, constants[i]);
      })
      .def("append", [](Kernel& self, Op op, const std::vector<Slot>& d, const std::vector<Slot>& s,
                        const std::vector<Slot>& guard, u16 form, u16 flags, Space space, Scope scope, u8 width,
                        u8 count, i64 offset, u32 target, u32 position) {
        Instr in{op, space, scope, width, count, u8(d.size()), u8(s.size()), flags, form,
                 guard.empty() ? kNoGuard : guard[0], target, position, offset};
        if (d.size() > in.d.size() || s.size() > in.s.size()) throw std::invalid_argument("too many operands");
        std::ranges::copy(d, in.d.begin());
        std::ranges::copy(s, in.s.begin());
        self.code.push_back(in);
      });
}

void bind_results(nb::module_& m) {
  nb::class_<Site>(m, "Site")
      .def_ro("launch", &Site::launch).def_ro("block", &Site::block).def_ro("thread", &Site::thread)
      .def_ro("pc", &Site::pc).def_ro("action", &Site::action);
  nb::class_<Finding>(m, "Finding")
      .def_ro("code", &Finding::code).def_ro("sites", &Finding::sites).def_ro("region", &Finding::region)
      .def_ro("offset", &Finding::offset).def_ro("count", &Finding::count);
  nb::class_<BlockTrace>(m, "BlockTrace")
      .def_ro("instructions", &BlockTrace::instructions)
      .def_prop_ro("warps", [](const BlockTrace& self) {
        nb::list warps;
        for (const auto& entries : self.warps) warps.append(to_bytes(entries));
        return warps;
      });
  nb::class_<LaunchTrace>(m, "LaunchTrace")
      .def_prop_ro("counters", [](const LaunchTrace& self) { return to_bytes(self.counters); })
      .def_ro("blocks", &LaunchTrace::blocks).def_ro("instructions", &LaunchTrace::instructions)
      .def_ro("truncated", &LaunchTrace::truncated);
}

}  // namespace

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // cached programs live until the process ends
  bind_program(m);
  bind_results(m);
  using Dims = std::array<u32, 3>;
  using Bytes = nb::ndarray<u8, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  nb::class_<Machine>(m, "Machine")
      .def("__init__", [](Machine* self, u32 ranks, u32 sms, u64 schedule_seed, u32 value_seed, u64 budget, bool trace, u64 memory_budget) {
        new (self) Machine({ranks, sms, schedule_seed, value_seed, budget, trace, memory_budget});
      })
      .def("add_buffer", [](Machine& self, Bytes data, u32 flags, i32 home, u64 lead) { return self.add_buffer(data.data(), data.size(), flags, home, lead); },
           "data"_a.noconvert(), "flags"_a, "home"_a = -1, "lead"_a = 0, nb::keep_alive<1, 2>())
      .def("set_runs", &Machine::set_runs)
      .def("add_multicast", &Machine::add_multicast)
      .def("add_launch", [](Machine& self, u32 rank, std::shared_ptr<Kernel> kernel, Dims grid, Dims block, Dims cluster,
                            u32 shared, bool pdl, bool traced, u32 blocks_per_sm, const nb::bytes& parameters) {
        self.add_launch({rank, std::move(kernel), grid, block, cluster, shared, pdl, traced, blocks_per_sm, to_vector(parameters)});
      })
      .def("run", [](Machine& self) {
        nb::gil_scoped_release released;
        self.run([] {
          nb::gil_scoped_acquire acquired;
          if (PyErr_CheckSignals()) throw nb::python_error();
        });
      })
      .def("trace", &Machine::trace_of, nb::rv_policy::reference_internal)
      .def_prop_ro("findings", &Machine::findings)
      .def("reached", [](const Machine& self, u32 launch) { return to_bytes(self.reached(launch)); })
      .def("waited_first", &Machine::waited_first)
      .def_prop_ro("instructions", &Machine::instructions);
}
