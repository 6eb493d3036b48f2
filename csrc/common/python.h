// Exposes a backend's kernels to Python. Tensors are read through their Python attributes, so the
// module does not link libtorch and serves every torch version.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "kernels.h"

namespace univfast {

namespace py = pybind11;

// Python objects that every call needs. Never freed: static destructors outlive the interpreter.
struct Torch {
  static py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }
  static py::handle named(const char* name) {
    return py::object(py::module_::import("torch").attr(name)).release();
  }

  py::handle data_ptr = intern("data_ptr"), dtype = intern("dtype");
  py::handle shape = intern("shape"), stride = intern("stride"), place = intern("place");
  std::array<py::handle, 12> dtypes{named("float32"),  named("float64"), named("float16"),
                                    named("bfloat16"), named("int8"),    named("int16"),
                                    named("int32"),    named("int64"),   named("uint8"),
                                    named("uint16"),   named("uint32"),  named("uint64")};

  static const Torch& get() {
    static const Torch torch;
    return torch;
  }
};

inline std::vector<int64_t> integers(const py::tuple& tuple) {
  std::vector<int64_t> values;
  values.reserve(tuple.size());
  for (const py::handle item : tuple) values.push_back(PyLong_AsLongLong(item.ptr()));
  if (PyErr_Occurred()) throw py::error_already_set();
  return values;
}

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Skips the bound method that attr()() would make: this runs for every argument of every call.
inline py::object call_method(py::handle object, py::handle name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}

inline void* address_of(py::handle tensor) {
  return reinterpret_cast<void*>(call_method(tensor, Torch::get().data_ptr).cast<uintptr_t>());
}

inline Array view_of(py::handle tensor) {
  if (tensor.is_none()) return {};
  const Torch& torch = Torch::get();
  const py::object dtype = tensor.attr(torch.dtype);
  for (size_t code = 0; code < torch.dtypes.size(); ++code) {
    if (!dtype.is(torch.dtypes[code])) continue;
    return {address_of(tensor), static_cast<Dtype>(code), integers(tensor.attr(torch.shape)),
            integers(call_method(tensor, torch.stride)), tensor.ptr()};
  }
  throw py::type_error("no kernel for this element type");
}

// Forwards a kernel's requests to a univfast.ops.backends.Call.
class PythonContext final : public Context {
 public:
  explicit PythonContext(py::handle call) : call_(call) {
    const auto [thread_count, device_index, stream_handle] =
        call.attr(Torch::get().place).cast<std::tuple<int, int, uintptr_t>>();
    threads = thread_count;
    device = device_index;
    stream = reinterpret_cast<void*>(stream_handle);
  }

  Array allocate(Dtype dtype, int64_t rows, int64_t columns) override {
    py::gil_scoped_acquire gil;
    const py::handle torch_dtype = Torch::get().dtypes[static_cast<size_t>(dtype)];
    return view_of(allocations_.emplace_back(call_.attr("allocate")(torch_dtype, rows, columns)));
  }

  void multiply(const Array& left, const Array& right, const Array& product) override {
    py::gil_scoped_acquire gil;
    call_.attr("multiply")(tensor(left), tensor(right), tensor(product));
  }

 private:
  static py::handle tensor(const Array& array) { return static_cast<PyObject*>(array.owner); }

  py::handle call_;
  std::vector<py::object> allocations_;
};

template <class Result, class... Arguments>
void bind_kernel(py::module_& module, const char* name, Result (*kernel)(Context&, Arguments...)) {
  module.def(name, [kernel](py::handle call, Arguments... arguments) {
    PythonContext context(call);
    py::gil_scoped_release unlocked;
    return kernel(context, arguments...);
  });
}

inline py::module_ bind_backend(py::module_& parent, const char* name, const Kernels& kernels) {
  Torch::get();  // imports torch now, while the import lock keeps other threads out
  py::module_ module = parent.def_submodule(name);
#define UNIVFAST_BIND(Type, kernel) bind_kernel(module, #kernel, kernels.kernel);
  UNIVFAST_FOR_EACH_KERNEL(UNIVFAST_BIND)
  return module;
}

inline py::module_ bind_cpu_kernels(py::module_ module, const CpuKernels& kernels) {
  UNIVFAST_FOR_EACH_CPU_KERNEL(UNIVFAST_BIND)
  return module;
}

}  // namespace univfast

template <>
struct pybind11::detail::type_caster<univfast::Array> {
  PYBIND11_TYPE_CASTER(univfast::Array, const_name("torch.Tensor | None"));

  bool load(handle tensor, bool) {
    value = univfast::view_of(tensor);
    return true;
  }
};
