// Runs one call of the C API: `replay OP < call > outputs`. test_aarch64.py writes the one and reads the other.
#include <iostream>
#include <vector>

#include "c_api/roihead.h"

namespace {

template <class T>
std::vector<T> read_list() {
  int64_t count = 0;
  std::cin.read(reinterpret_cast<char*>(&count), sizeof count);
  std::vector<T> items(count);
  std::cin.read(reinterpret_cast<char*>(items.data()), count * sizeof(T));
  return items;
}

bool failed(const char* error) {
  if (error) std::cerr << error << '\n';
  return error;
}

}  // namespace

int main(int, char** arguments) {
  auto inputs = read_list<RoiheadTensor>(), outputs = read_list<RoiheadTensor>();
  auto attributes = read_list<RoiheadAttribute>();
  std::vector<std::vector<char>> buffers;
  for (auto* tensors : {&inputs, &outputs})
    for (RoiheadTensor& tensor : *tensors) tensor.data = buffers.emplace_back(read_list<char>()).data();
  std::vector<std::vector<double>> values;
  for (RoiheadAttribute& attribute : attributes) {
    values.push_back(read_list<double>());
    attribute = {values.back().data(), values.back().size()};
  }

  std::vector<RoiheadTensor> described(outputs.size());
  RoiheadCall call{arguments[1],
                   attributes.data(),
                   attributes.size(),
                   inputs.data(),
                   inputs.size(),
                   described.data(),
                   described.size(),
                   0,
                   1,
                   0};
  size_t workspace_bytes = 0;
  if (failed(roihead_prepare(&call, &workspace_bytes))) return 1;
  std::vector<char> workspace(workspace_bytes);
  call.outputs = outputs.data();
  if (failed(roihead_run(&call, workspace.data(), nullptr))) return 1;
  for (size_t i = inputs.size(); i < buffers.size(); ++i) std::cout.write(buffers[i].data(), buffers[i].size());
}
