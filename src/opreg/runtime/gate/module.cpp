// The gate's Python interface.

#include <ATen/ScalarOps.h>
#include <pthread.h>

#include "direct.h"
#include "gate.h"
#include "shortcuts.h"

namespace opreg {
namespace {

Gate* make_gate(const std::string& name, const std::string& overload, const std::string& key,
                bool takes_numbers, Reach reach) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  auto [entrance, lane] = entrance_of(op.operator_name());
  return new Gate(op, c10::parseDispatchKey(key), takes_numbers, reach, entrance, lane);
}

at::Tensor wrap(py::handle number) {
  if (PyBool_Check(number.ptr())) return at::native::wrapped_scalar_tensor(number.cast<bool>());
  if (PyLong_Check(number.ptr())) return at::native::wrapped_scalar_tensor(number.cast<int64_t>());
  return at::native::wrapped_scalar_tensor(number.cast<double>());
}

// Overriding a kernel warns, and here that is the whole purpose.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace
}  // namespace opreg

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace opreg;
  pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });

  py::class_<Replay, std::shared_ptr<Replay>>(module, "Replay", py::module_local())
      .def(py::init<const at::Tensor&, uintptr_t, std::vector<Replay::Allocation>,
                    std::vector<Replay::Launch>, Integers, int64_t, int64_t,
                    std::vector<Replay::Input>, std::optional<Replay::Allocation>>());
  py::class_<Verdicts, std::shared_ptr<Verdicts>>(module, "Verdicts", py::module_local())
      .def(py::init<>())
      .def("hand_back_below",
           [](Verdicts& self, double bytes, double dense_bytes, bool is_patient) {
             self.native_below = bytes;
             self.dense_below = dense_bytes;
             self.is_patient = is_patient;
           })
      .def("lacks", [](const Verdicts& self,
                       const py::tuple& args) { return DirectCall(args).is_new_to(self); })
      .def("remember",
           [](Verdicts& self, const py::tuple& args, std::shared_ptr<Replay> replay) {
             DirectCall(args).remember(self, std::move(replay));
           })
      .def("replay",
           [](const Verdicts& self, const py::tuple& args) {
             HANDLE_TH_ERRORS
             return DirectCall(args).replay(self);
             END_HANDLE_TH_ERRORS_PYBIND
           })
      .def("__len__", &Verdicts::size);
  py::enum_<Reach>(module, "Reach", py::module_local())
      .value("BROADCASTS", Reach::BROADCASTS)
      .value("REDUCES", Reach::REDUCES)
      .value("JOINS", Reach::JOINS)
      .value("LOOKS_UP", Reach::LOOKS_UP)
      .value("SELECTS", Reach::SELECTS)
      .value("UPDATES", Reach::UPDATES);
  py::class_<Gate, std::unique_ptr<Gate, py::nodelete>>(module, "Gate", py::module_local())
      .def(py::init(&make_gate))
      .def("open",
           [](Gate& self, py::object handler, std::shared_ptr<Verdicts> verdicts) {
             Silence silence;
             c10::WarningUtils::WarningHandlerGuard guard(&silence);
             self.open(std::move(handler), std::move(verdicts));
           })
      .def("close", &Gate::close);
  module.def("set_recording", [](bool value) { recording = value; });
  module.def("wrap", &wrap);
  module.def("exchange_inside", [](bool value) { return std::exchange(is_inside, value); });
}
