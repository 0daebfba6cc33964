// Serves requests to load and run .pte files through ExecuTorch's Module.
//
// Usage: runner WEIGHT_CACHE SHARED_WORKSPACE THREAD_POOL, each 0 or 1.
//
// Requests arrive on standard input and replies leave on standard output. A number is 8 bytes in
// the machine's order. A string, or a tensor's data, is its length and then its bytes. Each reply
// begins with the runtime's error code. protocol.py is the other side.

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/extension/threadpool/threadpool_guard.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/runtime.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace {

using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::extension::BufferDataLoader;
using executorch::extension::Module;
using executorch::extension::TensorPtr;
using executorch::runtime::DataLoader;
using executorch::runtime::Error;
using executorch::runtime::EValue;

// Vectorized kernels read a little past the end of a tensor.
constexpr size_t kOverreadBytes = 16;

template <typename Number = int64_t>
Number read_number() {
  Number number{};
  if (!std::cin.read(reinterpret_cast<char*>(&number), sizeof number)) {
    std::_Exit(EXIT_SUCCESS);
  }
  return number;
}

std::string read_string(size_t spare_bytes = 0) {
  const size_t size = read_number();
  std::string text(size + spare_bytes, '\0');
  std::cin.read(text.data(), size);
  return text;
}

template <typename Item>
std::vector<Item> read_list() {
  std::vector<Item> items(read_number());
  for (Item& item : items) {
    item = static_cast<Item>(read_number());
  }
  return items;
}

template <typename Number = int64_t>
void write_number(std::common_type_t<Number> number) {
  std::cout.write(reinterpret_cast<const char*>(&number), sizeof number);
}

void write_string(std::string_view text) {
  write_number(text.size());
  std::cout.write(text.data(), text.size());
}

template <typename Items>
void write_list(const Items& items) {
  write_number(items.size());
  for (auto item : items) {
    write_number(item);
  }
}

void write_status(Error error) { write_number(static_cast<int64_t>(error)); }

// The arguments of one call, and the memory that they point to.
struct Arguments {
  std::deque<std::string> bytes;
  std::deque<executorch::aten::ArrayRef<char>> strings;
  std::vector<TensorPtr> tensors;
  std::vector<EValue> values;
};

EValue read_value(Arguments& arguments) {
  const std::string kind = read_string();
  if (kind == "tensor") {
    const auto type = static_cast<ScalarType>(read_number());
    auto sizes = read_list<executorch::aten::SizesType>();
    auto dim_order = read_list<executorch::aten::DimOrderType>();
    char* data = arguments.bytes.emplace_back(read_string(kOverreadBytes)).data();
    return *arguments.tensors.emplace_back(
        executorch::extension::make_tensor_ptr(sizes, data, dim_order, {}, type));
  }
  if (kind == "str") {
    const std::string& text = arguments.bytes.emplace_back(read_string());
    return &arguments.strings.emplace_back(text.data(), text.size());
  }
  if (kind == "int") return read_number();
  if (kind == "bool") return read_number() != 0;
  if (kind == "float") return read_number<double>();
  return EValue();
}

void write_value(const EValue& value) {
  if (value.isTensor()) {
    const Tensor& tensor = value.toTensor();
    write_string("tensor");
    write_number(static_cast<int64_t>(tensor.scalar_type()));
    write_list(tensor.sizes());
    write_list(tensor.dim_order());
    write_string({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
  } else if (value.isString()) {
    write_string("str");
    write_string(value.toString());
  } else if (value.isInt()) {
    write_string("int");
    write_number(value.toInt());
  } else if (value.isBool()) {
    write_string("bool");
    write_number(value.toBool());
  } else if (value.isDouble()) {
    write_string("float");
    write_number<double>(value.toDouble());
  } else {
    write_string("NoneType");
  }
}

void write_values(const std::vector<EValue>& values) {
  write_number(values.size());
  for (const EValue& value : values) {
    write_value(value);
  }
}

struct LoadedModule {
  // Declared first, so that they outlive the module that borrows them.
  std::deque<std::vector<char>> buffers;
  std::unique_ptr<Module> module;

  std::unique_ptr<DataLoader> read_into_buffer(const std::string& path) {
    auto& buffer = buffers.emplace_back(std::filesystem::file_size(path));
    std::ifstream(path, std::ios::binary).read(buffer.data(), buffer.size());
    return std::make_unique<BufferDataLoader>(buffer.data(), buffer.size());
  }
};

void open_module(LoadedModule& loaded) {
  const std::string program = read_string(), weights = read_string(), source = read_string();
  const bool share_arenas = read_number();
  if (source == "buffer") {
    auto program_loader = loaded.read_into_buffer(program);
    auto weights_loader = weights.empty() ? nullptr : loaded.read_into_buffer(weights);
    loaded.module = std::make_unique<Module>(
        std::move(program_loader), nullptr, nullptr, nullptr, std::move(weights_loader),
        share_arenas);
  } else {
    const auto mode = source == "mapping" ? Module::LoadMode::Mmap : Module::LoadMode::File;
    loaded.module =
        std::make_unique<Module>(program, weights, mode, nullptr, nullptr, nullptr, share_arenas);
  }
  write_status(loaded.module->load());
}

// Replies with the outputs, and then with the inputs, which the method may have written.
void run_method(Module& module) {
  const std::string method = read_string();
  const int64_t repeats = read_number();
  Arguments arguments;
  for (int64_t count = read_number(); count > 0; --count) {
    arguments.values.push_back(read_value(arguments));
  }
  for (int64_t done = 1; done < repeats; ++done) {
    (void)module.execute(method, arguments.values);
  }
  // counter.c counts the instructions between these two system calls.
  getppid();
  const auto outputs = module.execute(method, arguments.values);
  getppid();
  write_status(outputs.error());
  if (outputs.ok()) {
    write_values(*outputs);
    write_values(arguments.values);
  }
}

Error configure_xnnpack(bool weight_cache, bool shared_workspace) {
  constexpr int kWorkspacePerDelegate = 0, kOneWorkspace = 2;
  executorch::runtime::BackendOptions<2> options;
  (void)options.set_option("weight_cache_enabled", weight_cache);
  (void)options.set_option(
      "workspace_sharing_mode", shared_workspace ? kOneWorkspace : kWorkspacePerDelegate);
  return executorch::runtime::set_option("XnnpackBackend", options.view());
}

}  // namespace

int main(int argc, char** argv) {
  executorch::runtime::runtime_init();
  if (argc != 4 || configure_xnnpack(std::atoi(argv[1]), std::atoi(argv[2])) != Error::Ok) {
    return EXIT_FAILURE;
  }
  executorch::extension::threadpool::NoThreadPoolGuard::set_enabled(!std::atoi(argv[3]));

  std::map<int64_t, LoadedModule> modules;
  while (true) {
    const std::string request = read_string();
    const int64_t handle = read_number();
    if (request == "open") {
      open_module(modules[handle]);
    } else if (request == "load") {
      write_status(modules.at(handle).module->load_method(read_string()));
    } else if (request == "run") {
      run_method(*modules.at(handle).module);
    } else {
      modules.erase(handle);
      write_status(Error::Ok);
    }
    std::cout.flush();
  }
}
