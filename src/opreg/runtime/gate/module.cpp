// The gate's Python interface. `runtime/router.py` and `runtime/trace.py` are its other side.

#include <c10/core/GradMode.h>
#include <pthread.h>
#include <torch/csrc/Exceptions.h>

#include "gate.h"
#include "python.h"

namespace opreg {
namespace {

// Python runs with the GIL, and its calls to PyTorch go native.
struct InPython {
  py::gil_scoped_acquire gil;
  Inside inside;
};

template <class Item>
std::vector<Item> array_of(py::handle bytes) {
  auto view = bytes.cast<std::string_view>();
  std::vector<Item> items(view.size() / sizeof(Item));
  if (!view.empty()) std::memcpy(static_cast<void*>(items.data()), view.data(), view.size());
  return items;
}

Route::Launch launch_of(py::handle fields) {
  Route::Launch launch{{}, {}, array_of<std::pair<size_t, int64_t>>(fields.attr("pointers")),
                       fields.attr("values").cast<size_t>()};
  py::object launcher = fields.attr("launcher");
  if (py::isinstance<py::bytes>(launcher)) {
    launch.kernel = array_of<CudaKernel>(launcher).at(0);
    return launch;
  }
  launch.otherwise = [launcher = shared(launcher)](Route::Numbers grid, Route::Numbers values) {
    InPython python;
    return py::handle(launcher.get())(py::tuple(to_python(grid)), to_python(values)).cast<std::string>();
  };
  return launch;
}

// From a `trace.Lesson`.
Lesson lesson_of(py::handle fields) {
  auto route = std::make_shared<Route>();
  route->decision = shared(fields.attr("decision"));
  if (py::object holds = fields.attr("holds"); !holds.is_none())
    route->holds = [holds = shared(holds)] {
      if (!Py_IsInitialized()) return true;
      InPython python;
      return py::handle(holds.get())().cast<bool>();
    };
  if (py::object work = fields.attr("work"); !work.is_none()) {
    route->is_native = false;
    route->numbers = array_of<int64_t>(work.attr("numbers"));
    route->from_registers = array_of<std::pair<size_t, size_t>>(work.attr("from_registers"));
    if (py::object sample = work.attr("sample"); !sample.is_none())
      route->allocator = impl_of(sample)->storage().allocator();
    for (py::handle each : work.attr("allocations"))
      route->allocations.push_back({py::len(each.attr("shape")), dtype_of(each.attr("dtype")),
                                    each.attr("device").attr("type").cast<std::string>() == "cpu"});
    for (py::handle each : work.attr("launches")) route->launches.push_back(launch_of(each));
    route->results = array_of<int64_t>(work.attr("results"));
    route->integers = work.attr("integers").cast<size_t>();
    route->written = work.attr("written").cast<int64_t>();
    route->resizes = work.attr("resizes").cast<bool>();
    route->elementwise = work.attr("elementwise").cast<bool>();
    route->updates = work.attr("updates").cast<size_t>();
    route->counts_versions = work.attr("counts_versions").cast<bool>();
    route->table = array_of<int64_t>(work.attr("table"));
    route->tail = work.attr("tail").cast<std::string>();
    if (py::object upload = work.attr("upload"); !upload.is_none())
      route->upload = [upload = shared(upload)](std::string_view bytes) {
        InPython python;
        return tensor_of(py::handle(upload.get())(py::bytearray(bytes.data(), bytes.size())));
      };
    route->seed = work.attr("seed").cast<int64_t>();
    route->draw = [draw = shared(work.attr("draw"))](const Call& call, const at::TensorBase& seed) {
      InPython python;
      return py::handle(draw.get())(to_python(seed), generator_of(call)).cast<std::string>();
    };
  }
  py::object steps = fields.attr("steps");
  return {route, steps.is_none() ? std::vector<Step>() : array_of<Step>(steps), !steps.is_none()};
}

class PythonRouter : public Router {
 public:
  // `keywords` name the last arguments of a direct call. An overload's are in its schema.
  explicit PythonRouter(std::shared_ptr<PyObject> router, PyObject* keywords = Py_None)
      : router_(std::move(router)), keywords_(keywords) {}

  Floor floor(const Call& call) override {
    if (!Py_IsInitialized()) return {INFINITY, INFINITY, false};
    InPython python;
    py::tuple floor = method("floor")(to_python(handle_of(call.tensors[0])));
    return {floor[0].cast<double>(), floor[1].cast<double>(), floor[2].cast<bool>()};
  }

  Answer ask(const Call& call, bool may_trace, bool is_small, Lesson& lesson, Results& results) override {
    if (!Py_IsInitialized()) return Answer::NATIVE;
    InPython python;
    py::object answer = method("answer")(to_python(call), keywords_, may_trace, is_small, call.is_long());
    if (answer.is_none()) return Answer::NATIVE;
    if (!py::isinstance<py::list>(answer)) return lesson = lesson_of(answer), Answer::LESSON;
    for (py::handle each : answer)
      if (PyLong_Check(each.ptr())) results.integers.push_back(each.cast<int64_t>());
      else results.tensors.push_back(tensor_of(each));
    return Answer::DONE;
  }

  std::string refusal(const Call& call) override {
    InPython python;
    return method("refusal")(to_python(call)).cast<std::string>();
  }

  void note(const Call& call, const Route* route, const std::string& reason) override {
    if (!Py_IsInitialized()) return;
    InPython python;
    py::object outcome = route ? borrowed(route->decision.get()) : py::str(reason);
    method("note")(to_python(call), keywords_, outcome);
  }

  bool is_in_forward() override {
    if (!Py_IsInitialized()) return false;
    py::gil_scoped_acquire gil;
    return method("is_in_forward")().cast<bool>();
  }

  void object(const Call& call) override {
    InPython python;
    method("object_to")(to_python(call), keywords_, call.refusal ? call.refusal : "");
  }

 private:
  std::shared_ptr<PyObject> router_;
  py::handle keywords_;

  py::object method(const char* name) const { return py::handle(router_.get()).attr(name); }
};

// Whether only a kernel would act on the call: no gradient, mode or transform.
bool needs_no_dispatch(const Call& call) {
  auto included = c10::impl::tls_local_dispatch_key_set().included_;
  if ((included | c10::default_included_set) != c10::default_included_set) return false;
  for (c10::TensorImpl* tensor : call.tensors) {
    if (!tensor->autograd_meta()) continue;
    if (tensor->requires_grad() && c10::GradMode::is_enabled()) return false;
    at::TensorBase handle = handle_of(tensor);
    // Both types are one pointer, and `Tensor.h` takes seconds to compile.
    if (reinterpret_cast<const at::TensorBase&>(tensor->_fw_grad(0, handle)).defined()) return false;
  }
  return true;
}

// A call of one of opreg's own functions. None sends it native, and NotImplemented to Python.
py::object serve_direct(Routes& routes, py::handle router, py::tuple args, py::dict kwargs, bool is_bare) {
  HANDLE_TH_ERRORS
  auto unknown = borrowed(Py_NotImplemented);
  PyObject* first = args.empty() ? Py_None : args[0].ptr();
  if (PyList_CheckExact(first) && PyList_GET_SIZE(first)) first = PyList_GET_ITEM(first, 0);
  if (!is_plain_tensor(first)) return unknown;
  std::optional<Call> call;
  {
    Inside inside;  // or a torch function mode would see each tensor being read
    call.emplace(impl_of(first)->key_set().highestBackendKey(), false);
    for (py::handle each : args) add(*call, each.ptr());
    for (auto [name, value] : kwargs) add(*call, value.ptr());
    for (auto [name, value] : kwargs) add(*call, name.ptr());
  }
  if (call->refusal || call->tensors[0]->is_meta() || (is_bare && !needs_no_dispatch(*call)))
    return unknown;
  PythonRouter asked({std::shared_ptr<PyObject>(), router.ptr()}, kwargs.ptr());
  Results results;
  bool is_served;
  {
    py::gil_scoped_release released;  // a full queue blocks
    is_served = routes.serve(asked, *call, nullptr, results);
  }
  if (!is_served) return py::none();
  if (results.written) results.tensors[0] = handle_of(results.written);
  if (results.tensors.size() == 1) return to_python(results.tensors[0]);
  py::tuple all(results.tensors.size());
  for (size_t n = 0; n < all.size(); n++) all[n] = to_python(results.tensors[n]);
  return std::move(all);
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace
}  // namespace opreg

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace opreg;
  pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });

  py::class_<Routes, std::shared_ptr<Routes>>(module, "Routes", py::module_local())
      .def(py::init<bool, int>())
      .def("serve", &serve_direct)
      .def("__len__", &Routes::size);
  module.def("make_gate", [](std::string name, std::string overload, std::string key) {
    return py::capsule(make_gate(name, overload, key));
  });
  module.def("open", [](py::capsule gate, std::shared_ptr<Routes> routes, py::handle router,
                        bool takes_numbers, int bound) {
    auto asked = std::make_shared<PythonRouter>(shared(router));
    open(*gate.get_pointer<Gate>(), {routes, asked, takes_numbers, Bound(bound)});
  });
  module.def("close", [](py::capsule gate) { close(*gate.get_pointer<Gate>()); });
  module.def("watch", [](bool recording, bool verifying) {
    is_recording = recording;
    is_verifying = verifying;
  });
  module.def("mark_as_number", [](py::handle tensor) { impl_of(tensor)->set_wrapped_number(true); });
  // For a chip whose storages cannot resize themselves. `other`'s is left empty.
  module.def("take_memory", [](py::handle tensor, py::handle other) {
    auto* own = impl_of(tensor)->storage().unsafeGetStorageImpl();
    auto* given = impl_of(other)->storage().unsafeGetStorageImpl();
    own->set_data_ptr_noswap(given->set_data_ptr({nullptr, given->device()}));
    own->set_nbytes(given->nbytes());
    given->set_nbytes(0);
  });
  module.def("exchange_inside", [](bool value) { return std::exchange(is_inside, value); });
}
