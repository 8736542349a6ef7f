#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "timing.h"

namespace {

void bind_code(nb::module_& m) {
  using namespace ws;
  bind_enum<Unit>(m, "Unit");
  nb::class_<Deed>(m, "Deed")
      .def(nb::init<>())
      .def_rw("op", &Deed::op)
      .def_rw("fence", &Deed::fence)
      .def_rw("reads", &Deed::reads)
      .def_rw("strong", &Deed::strong)
      .def_rw("acquires", &Deed::acquires)
      .def_rw("past_l1", &Deed::past_l1)
      .def_rw("paired", &Deed::paired)
      .def_rw("retries", &Deed::retries)
      .def_rw("counts", &Deed::counts)
      .def_rw("reads_only", &Deed::reads_only)
      .def_rw("slot", &Deed::slot)
      .def_rw("pending", &Deed::pending)
      .def_rw("poll_sleep_ns", &Deed::poll_sleep_ns);
  nb::class_<Code>(m, "Code")
      .def("__init__",
           [](Code* self, u32 operations) {
             new (self) Code{{}, {}, std::vector<u32>(operations + 1), std::vector<Deed>(operations), 1};
           })
      .def("set_deed",
           [](Code& self, u32 pc, const Deed& deed) {
             self.deeds.at(pc) = deed;
             self.slots = std::max(self.slots, deed.slot + 1);
           })
      // The runs must come in order.
      .def("add_run",
           [](Code& self, u32 start, u32 stop,
              const std::vector<std::tuple<float, std::array<float, kUnits>, std::vector<u32>, std::optional<u32>>>&
                  stages) {
             for (const auto& [cycles, demand, waits, event] : stages) {
               if (event >= self.deeds.size()) throw std::invalid_argument("no such instruction");
               self.stages.push_back(
                   {cycles, demand, u32(self.waits.size()), u32(waits.size()), event.value_or(Recording::kNone)});
               for (const u32 slot : waits) self.waits.push_back(slot), self.slots = std::max(self.slots, slot + 1);
             }
             for (u32 pc = start + 1; pc <= stop; ++pc) self.first_stage.at(pc) = u32(self.stages.size());
           });
}

void bind_recording(nb::module_& m) {
  using namespace ws;
  m.def("most_trace_entries", [](const Machine& machine) { return machine.tracer().most_entries(); });
  m.def("ranks_are_alike", [](const Machine& machine) { return ranks_are_alike(machine.tracer()); });
  m.def("trace_overflowed", [](const Machine& machine) { return machine.tracer().overflowed(); });
  nb::class_<Recording>(m, "Recording")
      .def("__init__",
           [](Recording* self, const Machine& machine, u32 ranks, const std::vector<u32>& kept,
              const std::vector<u32>& code_of, std::vector<Code> codes) {
             if (kept.size() != code_of.size()) throw std::invalid_argument("each launch needs its code");
             new (self) Recording(Recording::of(machine.tracer(), ranks, kept, code_of, std::move(codes)));
           })
      .def("counters", [](const Recording& self, u32 launch) { return to_bytes(self.launches.at(launch).counters); })
      .def("instructions", [](const Recording& self, u32 launch) { return self.launches.at(launch).instructions; })
      .def("__getstate__",
           [](const Recording& self) {
             const std::string bytes = self.to_bytes();
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("__setstate__", [](Recording* self, const nb::bytes& bytes) {
        new (self) Recording(Recording::from_bytes({bytes.c_str(), bytes.size()}));
      });
}

void bind_simulation(nb::module_& m) {
  using ws::u32, ws::u64;
  using namespace ws::timing;
  bind_enum<Cause>(m, "Cause");
  nb::class_<Simulation>(m, "Simulation")
      .def("__init__",
           [](Simulation* self, const nb::dict& values, ws::Layout layout, bool profiles) {
             Constants constants;
#define CONSTANT(name) constants.name = nb::cast<double>(values[#name]);
#include "timing_constants.inc"
#undef CONSTANT
             new (self) Simulation(constants, std::move(layout), profiles);
           })
      .def(
          "add_call",
          [](Simulation& self, const ws::Recording& recording, const std::vector<u32>& warm) {
            return self.add_call(recording, warm);
          },
          nb::keep_alive<1, 2>())
      .def("add_launch",
           [](Simulation& self, u32 call, u32 launch, std::vector<u32> after, const std::vector<u32>& previous,
              u64 stream) {
             return self.add_launch(
                 call, launch,
                 {std::move(after), previous.empty() ? std::nullopt : std::optional(previous[0]), stream});
           })
      .def("add_assumed", [](Simulation& self, double cycles, u64 bytes, std::vector<u32> after,
                             u64 stream) { return self.add_assumed({cycles, bytes}, {std::move(after), {}, stream}); })
      .def("run", &Simulation::run, nb::call_guard<nb::gil_scoped_release>())
      // Its start, release and end in cycles, its round trips and hops, and its bytes.
      .def("outcome",
           [](const Simulation& self, u32 number) {
             const Running& launch = self.launch(number);
             const Traffic& sectors = launch.traffic;
             return std::tuple(launch.started, launch.released.moment.time, launch.end.time,
                               launch.end.depth % Moment::kAfterWait, launch.end.depth / Moment::kHop,
                               sectors.hbm_read * ws::kSectorBytes, sectors.hbm_written * ws::kSectorBytes,
                               sectors.nvlink * ws::kSectorBytes);
           })
      .def("l2_sectors", [](const Simulation& self, u32 number) { return self.launch(number).l2_sectors; })
      .def("critical_path", [](const Simulation& self, u32 number, double since) {
        nb::list shares;
        for (const auto& [cause, origin, cycles] : self.critical_path(number, since))
          shares.append(nb::make_tuple(cause, origin.launch, ws::i32(origin.site), cycles));
        return shares;
      });
}

}  // namespace

void bind_timing(nb::module_& m) {
  bind_code(m);
  bind_recording(m);
  bind_simulation(m);
}
