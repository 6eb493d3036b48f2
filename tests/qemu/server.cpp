// Runs the best kernels of this CPU for tests/qemu/remote.py. A call is one line of words, its
// arrays lie in a file that both sides map, and the answer is a line too: the result, or ! and why
// the kernel refused.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>
#include <tuple>

#include "instruction_sets.h"

using namespace univfast;

namespace {

std::byte* arena;

template <class T>
  requires std::is_arithmetic_v<T>
void receive(T& number) {
  std::string word;
  std::cin >> word;
  if constexpr (std::is_integral_v<T>) {
    number = std::stoull(word);
  } else {
    number = std::strtod(word.c_str(), nullptr);
  }
}

void receive(Array& array);

template <class T>
void receive(std::vector<T>& items) {
  size_t count;
  receive(count);
  items.resize(count);
  for (T& item : items) receive(item);
}

void receive(Array& array) {
  int64_t owner, dtype, offset;
  if (receive(owner); !owner) return;
  receive(dtype), receive(offset), receive(array.shape), receive(array.strides);
  array.owner = reinterpret_cast<void*>(owner);
  array.dtype = static_cast<Dtype>(dtype);
  array.pointer = arena + offset;
}

struct CpuContext final : Context {  // only CUDA kernels ask for these
  Array allocate(Dtype, int64_t, int64_t) override { std::abort(); }
  void multiply(const Array&, const Array&, const Array&) override { std::abort(); }
};

template <class Result, class... Arguments>
void serve(Result (*kernel)(Context&, Arguments...)) {
  CpuContext context;
  receive(context.threads);
  std::tuple<std::remove_cvref_t<Arguments>...> arguments;
  std::apply([](auto&... each) { (receive(each), ...); }, arguments);
  const auto call = [&](const auto&... each) { return kernel(context, each...); };
  try {
    if constexpr (std::is_void_v<Result>) {
      std::apply(call, arguments);
    } else {
      std::cout << std::apply(call, arguments);
    }
  } catch (const std::invalid_argument& refusal) {
    std::cout << '!' << refusal.what();
  }
}

}  // namespace

int main(int, char** arguments) {
  const int file = open(arguments[1], O_RDWR);
  arena = static_cast<std::byte*>(
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  const InstructionSet* best = nullptr;
  for (const char* name : supported_instruction_sets()) {
    best = &load_instruction_set(name, run_on_new_threads);
    std::cout << name << ' ';
  }
  std::cout << std::endl;
  for (std::string name; std::cin >> name; std::cout << std::endl) {
#define SERVE(Type, kernel) \
  if (name == #kernel) serve(table.kernel);
    {
      const Kernels& table = best->kernels;
      UNIVFAST_FOR_EACH_KERNEL(SERVE)
    }
    const CpuKernels& table = best->cpu_kernels;
    UNIVFAST_FOR_EACH_CPU_KERNEL(SERVE)
  }
}
