// topk from Python object to Python objects, for inputs so small that the usual checks and
// conversions would take several times as long as the kernel. It declines all but the plain case.
#pragma once

#include <pybind11/numpy.h>

#include "common/python.h"

namespace univfast {

class TopKShortcut final : Context {
 public:
  // (values, indices) for a few contiguous float32 rows on the CPU and a valid k; or else None.
  static py::object call(TopK* kernel, py::handle scores, py::handle k) {
    const int64_t count = PyLong_CheckExact(k.ptr()) ? PyLong_AsLongLong(k.ptr()) : 0;
    PyErr_Clear();  // an overflow gave -1
    TopKShortcut shortcut(kernel, count);
    const Names& names = Names::get();
    const py::handle type = py::type::handle_of(scores);
    if (type.is(names.tensor)) return shortcut.of_tensor(scores);
    if (type.is(names.ndarray)) return shortcut.of_array(py::reinterpret_borrow<py::array>(scores));
    return py::none();
  }

  struct Names {
    py::handle tensor = Torch::named("Tensor"), strided = Torch::named("strided");
    py::handle ndarray = py::type::of(py::array()).release();
    py::handle is_cpu = Torch::intern("is_cpu"), layout = Torch::intern("layout");
    py::handle requires_grad = Torch::intern("requires_grad");
    py::handle is_contiguous = Torch::intern("is_contiguous");
    py::handle new_empty = Torch::intern("new_empty");
    py::handle keywords = py::make_tuple(Torch::get().dtype).release();

    static const Names& get() {
      static const Names names;
      return names;
    }
  };

 private:
  static constexpr int64_t kMostScores = 1 << 15;  // too few to share between threads

  TopKShortcut(TopK* kernel, int64_t k) : kernel_(kernel), k_(k) {}

  py::object of_tensor(py::handle scores) {
    const Torch& torch = Torch::get();
    const Names& names = Names::get();
    const auto has = [&](py::handle name, py::handle value) {
      return py::getattr(scores, name).is(value);
    };
    if (!has(torch.dtype, torch.dtypes[int(Dtype::float32)]) || !has(names.is_cpu, Py_True) ||
        !has(names.layout, names.strided) || !has(names.requires_grad, Py_False)) {
      return py::none();
    }
    const py::tuple shape = scores.attr(torch.shape);
    if (shape.size() > 2 || !accepts(integers(shape)) ||
        !call_method(scores, names.is_contiguous).cast<bool>()) {
      return py::none();
    }
    const auto new_empty = [&](Dtype dtype) {
      const py::int_ k(k_);
      PyObject* arguments[4] = {scores.ptr(), shape[0].ptr()};
      arguments[shape.size()] = k.ptr();
      arguments[shape.size() + 1] = torch.dtypes[int(dtype)].ptr();
      PyObject* keywords = dtype == Dtype::float32 ? nullptr : names.keywords.ptr();
      return checked(
          PyObject_VectorcallMethod(names.new_empty.ptr(), arguments, shape.size() + 1, keywords));
    };
    const py::object values = new_empty(Dtype::float32), indices = new_empty(Dtype::int64);
    run(address_of(scores), address_of(values), address_of(indices));
    return py::make_tuple(values, indices);
  }

  py::object of_array(const py::array& scores) {
    std::vector<int64_t> shape(scores.shape(), scores.shape() + scores.ndim());
    if (!py::array_t<float, py::array::c_style>::check_(scores) || !accepts(shape) ||
        reinterpret_cast<uintptr_t>(scores.data()) % alignof(float)) {
      return py::none();
    }
    shape.back() = k_;
    py::array_t<float> values(shape);
    py::array_t<int64_t> indices(shape);
    run(const_cast<void*>(scores.data()), values.mutable_data(), indices.mutable_data());
    return py::make_tuple(values, indices);
  }

  bool accepts(const std::vector<int64_t>& shape) {
    if (shape.empty()) return false;
    scores_.shape = shape;
    const int64_t rows = scores_.rows(), width = scores_.columns();
    return 1 <= k_ && k_ <= width && 1 <= rows && rows <= kMostScores / width;
  }

  void run(void* scores, void* values, void* indices) {
    py::gil_scoped_release unlocked;
    scores_.pointer = scores;
    kernel_(*this, scores_, {values, Dtype::float32, {scores_.rows(), k_}, {}},
            {indices, Dtype::int64, {scores_.rows(), k_}, {}});
  }

  // The CPU's topk asks for neither.
  Array allocate(Dtype, int64_t, int64_t) override { std::terminate(); }
  void multiply(const Array&, const Array&, const Array&) override { std::terminate(); }

  TopK* const kernel_;
  const int64_t k_;
  Array scores_;
};

inline void bind_topk_shortcut(py::module_ module, TopK* kernel) {
  TopKShortcut::Names::get();  // now, while the import lock keeps other threads out
  module.def("try_topk", [kernel](py::handle scores, py::handle k) {
    return TopKShortcut::call(kernel, scores, k);
  });
}

}  // namespace univfast
