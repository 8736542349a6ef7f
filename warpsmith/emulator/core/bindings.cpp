#include "bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>

#include "matrix.h"

using namespace nb::literals;
using namespace ws;

namespace {

std::vector<u8> to_vector(const nb::bytes& bytes) {
  const u8* data = static_cast<const u8*>(bytes.data());
  return {data, data + bytes.size()};
}

void bind_operations(nb::module_& m) {
  nb::enum_<Op> op(m, "Op", nb::is_arithmetic());
  for (const Operation& operation : operations()) op.value(operation.name, operation.op);
  nb::enum_<Trait>(m, "Trait")
      .value("EndsRun", kEndsRun)
      .value("Syncs", kSyncs)
      .value("Records", kRecords)
      .value("Accesses", kAccesses)
      .value("Stores", kStores);
  m.def("ops_with", [](Trait trait) {
    nb::set ops;
    for (const Operation& operation : operations())
      if (operation.traits & trait) ops.add(operation.op);
    return ops;
  });
  m.def("syntaxes", [] {
    nb::list found;
    for (const Operation& operation : operations())
      if (const Syntax& syntax = operation.operands.syntax; syntax.opcode)
        found.append(nb::make_tuple(operation.op, syntax.opcode, syntax.results, syntax.sources));
    return found;
  });
}

void bind_program(nb::module_& m) {
  bind_enum<Arrival>(m, "Arrival");
  bind_enum<AtomicOp>(m, "AtomicOp");
  bind_enum<BarrierMode>(m, "BarrierMode");
  bind_enum<Collective>(m, "Collective");
  bind_enum<FillShape>(m, "FillShape");
  bind_enum<MapField>(m, "MapField");
  bind_enum<MatrixForm>(m, "MatrixForm");
  bind_enum<MmaKind>(m, "MmaKind");
  bind_enum<Number>(m, "Number");
  bind_enum<Scope>(m, "Scope");
  bind_enum<Space>(m, "Space");
  bind_enum<Special>(m, "Special");
  bind_enum<Sum>(m, "Sum");
  bind_enum<TensorShape>(m, "TensorShape");

  for (size_t i = 0; i < kMemberCount<Flag>; ++i) m.attr(std::string(spelling(Flag(i))).c_str()) = 1u << i;
  const std::pair<const char*, u64> constants[] = {{"READ_ONLY", kReadOnly},       {"UNWRITTEN", kUnwritten},
                                                   {"PRODUCED", kProduced},        {"SCRATCH", kScratch},
                                                   {"SETTLED", kSettled},          {"NEW", kNew},
                                                   {"WINDOW_SHIFT", kWindowShift}, {"SHARED_WINDOW", kSharedWindow},
                                                   {"LOCAL_WINDOW", kLocalWindow}, {"PARAM_WINDOW", kParamWindow},
                                                   {"CONST_WINDOW", kConstWindow}, {"SHARED_BASE", kSharedBase},
                                                   {"PEER_SHIFT", kPeerShift}};
  for (const auto& [name, value] : constants) m.attr(name) = value;

  using Floats = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  m.def("multiply", [](Floats a, Floats b, Floats sums) {
    const size_t rows = a.shape(0), columns = b.shape(0), depth = a.shape(1);
    if (rows % RowGroup::kRows || columns % RowGroup::kColumns || depth % kHalfDepth || b.shape(1) != depth ||
        sums.shape(0) != rows || sums.shape(1) != columns)
      throw std::invalid_argument("the matrices do not fit each other, or are not whole tiles");
    const nb::gil_scoped_release released;
    multiply_whole(a.data(), b.data(), sums.data(), rows, columns, depth);
  });
  m.def("alu_forms", [] {
    nb::list forms;
    for (const AluForm& form : alu_forms()) forms.append(nb::make_tuple(form.name, form.results, form.sources));
    return forms;
  });
  m.def("atomic_forms", [] {
    nb::list forms;
    for (const AtomicForm& form : atomic_forms()) {
      const std::string name = std::string(spelling(form.op)) + "." + std::string(spelling(form.type));
      forms.append(nb::make_tuple(name, form.width, form.operands()));
    }
    return forms;
  });

  nb::class_<Kernel>(m, "Kernel")
      .def(
          "__init__",
          [](Kernel* self, const std::vector<u32>& constants, std::vector<u32> shared_constants,
             std::vector<Slot> undefined, const nb::bytes& module_data, u32 slots, u32 static_shared, u32 local_bytes) {
            new (self) Kernel{{},
                              std::vector<Lanes>(constants.size()),
                              std::move(shared_constants),
                              std::move(undefined),
                              to_vector(module_data),
                              slots,
                              static_shared,
                              local_bytes};
            for (size_t i = 0; i < constants.size(); ++i) std::ranges::fill(self->constants[i].v, constants[i]);
          })
      .def("append", [](Kernel& self, Op op, const std::vector<Slot>& d, const std::vector<Slot>& s,
                        const std::vector<Slot>& guard, u16 form, u32 flags, Space space, Scope scope, u8 width,
                        u8 count, i64 offset, u32 target, u32 position) {
        const bool plain =
            op == Op::Alu && guard.empty() &&
            !(flags & ~(1u << int(Flag::Leader) | 1u << int(Flag::Computes) | 1u << int(Flag::Progresses)));
        Instr in{op,
                 space,
                 scope,
                 width,
                 count,
                 u8(d.size()),
                 u8(s.size()),
                 plain,
                 form,
                 flags,
                 guard.empty() ? kNoGuard : guard[0],
                 target,
                 position,
                 offset};
        if (d.size() > in.d.size() || s.size() > in.s.size()) throw std::invalid_argument("too many operands");
        std::ranges::copy(d, in.d.begin());
        std::ranges::copy(s, in.s.begin());
        self.code.push_back(in);
        self.ops.set(size_t(op));
      });
}

void bind_results(nb::module_& m) {
  bind_enum<Problem>(m, "Problem");
  bind_enum<Action>(m, "Action");
  bind_enum<RegionKind>(m, "RegionKind");
  nb::class_<Where>(m, "Where")
      .def_ro("kind", &Where::kind)
      .def_ro("offset", &Where::offset)
      .def_ro("buffer", &Where::buffer);
  nb::class_<Site>(m, "Site")
      .def_ro("launch", &Site::launch)
      .def_ro("block", &Site::block)
      .def_ro("thread", &Site::thread)
      .def_ro("pc", &Site::pc)
      .def_ro("action", &Site::action)
      .def_ro("counts", &Site::counts);
  nb::class_<Finding>(m, "Finding")
      .def_ro("problem", &Finding::problem)
      .def_ro("sites", &Finding::sites)
      .def_ro("where", &Finding::where)
      .def_ro("count", &Finding::count);
}

void bind_launch(nb::module_& m) {
  nb::class_<Footprint>(m, "Footprint").def(nb::init<u32, u32, u32>());
  nb::class_<LaunchConfig>(m, "LaunchConfig")
      .def(nb::init<>())
      .def("__init__",
           [](LaunchConfig* self, std::shared_ptr<Kernel> kernel, Dims grid, Dims block, Dims cluster, Dims preferred,
              u32 shared, Footprint footprint, const nb::bytes& parameters) {
             new (self) LaunchConfig{0,      0,         std::move(kernel),     grid,  block, cluster, preferred,
                                     shared, footprint, to_vector(parameters), false, 0,     {},      false,
                                     {},     false};
           })
      .def_rw("thread_registers", &LaunchConfig::thread_registers)
      .def_rw("rank", &LaunchConfig::rank)
      .def_rw("stream", &LaunchConfig::stream)
      .def_rw("traced", &LaunchConfig::traced)
      .def_rw("twin", &LaunchConfig::twin)
      .def_rw("after", &LaunchConfig::after)
      .def_rw("pdl", &LaunchConfig::pdl)
      .def_rw("previous", &LaunchConfig::previous, nb::arg().none())
      .def_rw("alone", &LaunchConfig::alone);
}

void bind_machine(nb::module_& m) {
  using Bytes = nb::ndarray<u8, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  nb::class_<Machine>(m, "Machine")
      .def("__init__",
           [](Machine* self, u32 ranks, std::vector<Layout> layouts, u64 schedule_seed, u32 value_seed, bool trace,
              u64 memory_budget, u32 threads, bool traces_first_rank, bool checks_races) {
             new (self) Machine({ranks, std::move(layouts), schedule_seed, value_seed, trace, memory_budget, threads,
                                 traces_first_rank, checks_races});
           })
      .def(
          "add_buffer",
          [](Machine& self, u64 address, Bytes data, u32 flags, i32 home) {
            self.buffers().add(address, data.data(), data.size(), flags, home);
          },
          "address"_a, "data"_a.noconvert(), "flags"_a, "home"_a = -1, nb::keep_alive<1, 3>())
      .def("set_runs", [](Machine& self, u64 address, std::vector<u64> runs,
                          u64 bytes) { self.buffers().set_runs(address, std::move(runs), bytes); })
      .def("add_multicast", [](Machine& self, u64 address, std::vector<u64> members,
                               u64 size) { self.buffers().add_multicast(address, std::move(members), size); })
      .def("add_launch", &Machine::add_launch)
      .def("add_outside", &Machine::add_outside)
      .def(
          "run",
          [](Machine& self, u64 budget, nb::handle on_progress) {
            nb::gil_scoped_release released;
            self.run(budget, [&] {
              nb::gil_scoped_acquire acquired;
              if (PyErr_CheckSignals()) throw nb::python_error();
              if (const auto [launch, blocks] = self.progress(); !on_progress.is_none()) on_progress(launch, blocks);
            });
          },
          "budget"_a, "on_progress"_a = nb::none())
      .def("require_finished", &Machine::require_finished)
      .def("finished", [](const Machine& self, u32 launch) { return self.launches().finished(launch); })
      .def("take_output",
           [](Machine& self) {
             nb::list calls;
             for (const auto& [format, arguments] : std::exchange(self.output().calls, {}))
               calls.append(nb::make_tuple(nb::bytes(format.data(), format.size()),
                                           nb::bytes(arguments.data(), arguments.size())));
             return calls;
           })
      .def("reached", [](const Machine& self, u32 launch) { return to_bytes(self.launches().at(launch).reached); })
      .def("waited_first", [](const Machine& self, u32 launch) { return self.launches().waited_first(launch); })
      .def_prop_ro("findings", [](const Machine& self) { return self.findings(); })
      .def_prop_ro("finding_count", [](const Machine& self) { return self.findings().size(); })
      .def_prop_ro("halted", &Machine::halted)
      .def_prop_ro("history_bytes", &Machine::history_bytes)
      .def_prop_ro("instructions", &Machine::instructions);
}

}  // namespace

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // cached programs live until the process ends
  bind_operations(m);
  bind_program(m);
  bind_results(m);
  bind_launch(m);
  bind_machine(m);
  bind_timing(m);
}
