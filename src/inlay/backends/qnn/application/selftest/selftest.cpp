// Runs an export on the NPU, and holds its results to the expected ones.
//
//   selftest EXPORT_FOLDER PROVIDER_LIBRARY [RUNS]
//
// It ends with status 0 for a pass, 1 for a fail, and 2 if nothing could be tried.
// What to run is in selftest/cases.txt, one statement a line. Tensors are listed in the graph's own order.
//
//   option KEY VALUE                        for the provider
//   setting KEY VALUE                       for a session that has stages on the CPU
//   shared_weights                          the emulator cannot load the binaries
//   stage FILE                              a graph that must run wholly on the NPU
//   model FILE, or cpu_model FILE           the stages joined, or a whole task, with or without any on the NPU
//   input TYPE RANK DIMS... FILE            ONNX's number for the type; a file of one element fills the tensor
//   output TYPE RANK DIMS... FILE DB CHOSEN the least SQNR, and 1 if a small change upstream can flip the values
//
// In the file of a tensor of strings, each ends with a zero byte.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

namespace fs = std::filesystem;

namespace {

constexpr const char* kProvider = "QNNExecutionProvider";

struct Tensor {
  ONNXTensorElementDataType type;
  std::vector<int64_t> shape;
  fs::path file;
  double least_db = 0;
  bool is_chosen = false;
};

struct Case {
  std::string kind;
  std::string file;
  std::vector<Tensor> inputs, outputs;
};

struct Plan {
  std::unordered_map<std::string, std::string> options, settings;
  bool has_shared_weights = false;
  std::vector<Case> cases;
};

Plan ReadPlan(const fs::path& folder) {
  const fs::path path = folder / "cases.txt";
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path.string() + "; name the export's folder");
  Plan plan;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string word, key, value;
    if (!(words >> word)) continue;
    if (word == "option" || word == "setting") {
      words >> std::quoted(key) >> std::quoted(value);
      if (word == "option") {
        plan.options[key] = value;
      } else {
        plan.settings[key] = value;
      }
    } else if (word == "shared_weights") {
      plan.has_shared_weights = true;
    } else if (word == "stage" || word == "model" || word == "cpu_model") {
      words >> std::quoted(value);
      plan.cases.push_back({word, value, {}, {}});
    } else if ((word == "input" || word == "output") && !plan.cases.empty()) {
      int type = 0, rank = 0;
      words >> type >> rank;
      Tensor tensor{static_cast<ONNXTensorElementDataType>(type), {}, {}};
      for (int axis = 0; axis < rank; ++axis) {
        int64_t size = 0;
        if (!(words >> size)) break;
        tensor.shape.push_back(size);
      }
      words >> std::quoted(value);
      tensor.file = folder / value;
      if (word == "input") {
        plan.cases.back().inputs.push_back(tensor);
      } else {
        words >> tensor.least_db >> tensor.is_chosen;
        plan.cases.back().outputs.push_back(tensor);
      }
    } else {
      words.setstate(std::ios::failbit);
    }
    if (!words) throw std::runtime_error(path.string() + " is damaged at \"" + line + "\"; copy the export again");
  }
  for (const Case& test : plan.cases) {
    if (!test.outputs.empty()) return plan;
  }
  throw std::runtime_error(path.string() + " holds nothing to compare; copy the export again");
}

// Calls `use` with a value of the C++ type that holds this one's elements.
template <typename Use>
auto WithElement(ONNXTensorElementDataType type, Use use) {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: return use(float{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE: return use(double{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16: return use(Ort::Float16_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8: return use(uint8_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8: return use(int8_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16: return use(uint16_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16: return use(int16_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32: return use(uint32_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32: return use(int32_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64: return use(uint64_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64: return use(int64_t{});
    default: throw std::runtime_error("a tensor has the unknown type " + std::to_string(type));
  }
}

std::runtime_error Damaged(const fs::path& file) {
  return std::runtime_error(file.string() + " is missing or damaged; copy the export again");
}

Ort::Value Load(const Tensor& tensor) {
  Ort::AllocatorWithDefaultOptions allocator;
  Ort::Value value = Ort::Value::CreateTensor(allocator, tensor.shape.data(), tensor.shape.size(), tensor.type);
  const size_t element = WithElement(tensor.type, [](auto zero) { return sizeof(zero); });
  const size_t size = element * value.GetTensorTypeAndShapeInfo().GetElementCount();
  std::ifstream file(tensor.file, std::ios::binary);
  const std::vector<char> bytes{std::istreambuf_iterator<char>(file), {}};
  if (!file || (bytes.size() != size && bytes.size() != element)) throw Damaged(tensor.file);
  for (size_t at = 0; at < size; at += bytes.size()) {
    std::memcpy(value.GetTensorMutableData<char>() + at, bytes.data(), bytes.size());
  }
  return value;
}

double Number(double value) { return value; }
double Number(Ort::Float16_t value) { return value.ToFloat(); }

std::vector<double> Numbers(const Ort::Value& value) {
  const auto info = value.GetTensorTypeAndShapeInfo();
  return WithElement(info.GetElementType(), [&](auto zero) {
    const auto* data = value.GetTensorData<decltype(zero)>();
    std::vector<double> numbers(info.GetElementCount());
    for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = Number(data[i]);
    return numbers;
  });
}

bool HasTheSameStrings(const Ort::Value& actual, const Tensor& tensor) {
  std::ifstream file(tensor.file, std::ios::binary);
  bool is_same = true;
  for (size_t i = 0; i < actual.GetTensorTypeAndShapeInfo().GetElementCount(); ++i) {
    std::string expected;
    if (!std::getline(file, expected, '\0')) throw Damaged(tensor.file);
    is_same &= actual.GetStringTensorElement(i) == expected;
  }
  return is_same;
}

// Infinite for the very same values, and minus infinity or NaN for another shape or type, or for a NaN out of place.
double Sqnr(const Ort::Value& actual, const Tensor& tensor) {
  const auto info = actual.GetTensorTypeAndShapeInfo();
  if (info.GetShape() != tensor.shape || info.GetElementType() != tensor.type) return -INFINITY;
  if (tensor.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
    return HasTheSameStrings(actual, tensor) ? INFINITY : -INFINITY;
  }
  const std::vector<double> ours = Numbers(actual);
  const std::vector<double> expected = Numbers(Load(tensor));
  // A quantized tensor's zero point is no signal.
  const bool is_quantized = tensor.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 ||
                            tensor.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16;
  double centre = 0, signal = 0, noise = 0;
  if (is_quantized && expected.size() > 1) {
    for (double number : expected) centre += number / expected.size();
  }
  for (size_t i = 0; i < ours.size(); ++i) {
    if (std::isfinite(expected[i])) signal += (expected[i] - centre) * (expected[i] - centre);
    if (ours[i] != expected[i] && !(std::isnan(ours[i]) && std::isnan(expected[i]))) {
      noise += (ours[i] - expected[i]) * (ours[i] - expected[i]);
    }
  }
  return noise == 0 ? INFINITY : 10 * std::log10(signal / noise);
}

class SelfTest {
 public:
  explicit SelfTest(const fs::path& library) : plan_(ReadPlan("selftest")) {
    env_.RegisterExecutionProviderLibrary(kProvider, library.native());
    is_for_gpu_ = plan_.options["backend_type"] == "gpu";
    // With no NPU, the provider offers itself for the CPU, and there runs Qualcomm's emulator. Android lists no GPU,
    // and there any of the provider's devices will do, as the options choose the processor.
    const auto wanted = is_for_gpu_ ? OrtHardwareDeviceType_GPU : OrtHardwareDeviceType_NPU;
    for (const auto& device : env_.GetEpDevices()) {
      const bool is_best = devices_.empty() || device.Device().Type() == wanted;
      if (device.EpName() == std::string(kProvider) && is_best) devices_ = {device};
    }
    if (devices_.empty() || (is_for_gpu_ && IsEmulated())) {
      throw std::runtime_error("the provider finds no " + Processor() + " here; see README.md");
    }
    if (IsEmulated() && plan_.has_shared_weights) {
      throw std::runtime_error("the emulator cannot load a binary with shared weights; run this on the device");
    }
  }

  std::string Processor() const { return is_for_gpu_ ? "GPU" : "NPU"; }

  bool IsEmulated() const {
#if defined(__x86_64__) || defined(_M_X64)
    return devices_.front().Device().Type() == OrtHardwareDeviceType_CPU;
#else
    return false;
#endif
  }

  bool Run(int runs) {
    runs_ = runs;
    CheckStages();
    for (const Case& test : plan_.cases) {
      if (test.kind == "stage") continue;
      Guarded(test, [&] {
        Ort::Session session = Open(test, plan_.settings);
        if (!test.outputs.empty()) Check(session, test);
      });
    }
    return has_passed_;
  }

 private:
  // All stages are open at once, as in an application, so that a lack of memory shows.
  void CheckStages() {
    std::vector<Ort::Session> sessions;
    for (const Case& test : plan_.cases) {
      if (test.kind != "stage") continue;
      Guarded(test, [&] {
        sessions.push_back(Open(test, {{"session.disable_cpu_ep_fallback", "1"}, {"ep.share_ep_contexts", "1"}}));
        if (!test.outputs.empty()) Check(sessions.back(), test);
      });
    }
    while (!sessions.empty()) sessions.pop_back();  // The session that loaded a binary goes last.
  }

  template <typename Work>
  void Guarded(const Case& test, Work work) {
    try {
      work();
    } catch (const Ort::Exception& error) {
      std::cout << "FAIL  " << test.file << ": " << error.what() << std::endl;
      has_passed_ = false;
    }
  }

  Ort::Session Open(const Case& test, const std::unordered_map<std::string, std::string>& settings) {
    Ort::SessionOptions options;
    for (const auto& [key, value] : settings) options.AddConfigEntry(key.c_str(), value.c_str());
    if (test.kind != "cpu_model") options.AppendExecutionProvider_V2(env_, devices_, plan_.options);
    return Ort::Session(env_, fs::path(test.file).c_str(), options);
  }

  void Check(Ort::Session& session, const Case& test) {
    const std::vector<std::string> input_names = session.GetInputNames();
    const std::vector<std::string> output_names = session.GetOutputNames();
    if (input_names.size() != test.inputs.size() || output_names.size() != test.outputs.size()) {
      throw Ort::Exception("it has other inputs or outputs than it was exported with", ORT_INVALID_GRAPH);
    }
    std::vector<const char*> fed, fetched;
    for (const auto& name : input_names) fed.push_back(name.c_str());
    for (const auto& name : output_names) fetched.push_back(name.c_str());
    std::vector<Ort::Value> inputs, outputs;
    for (const Tensor& tensor : test.inputs) inputs.push_back(Load(tensor));

    std::vector<double> times;
    for (int run = 0; run < runs_; ++run) {
      const auto start = std::chrono::steady_clock::now();
      outputs = session.Run(Ort::RunOptions{}, fed.data(), inputs.data(), fed.size(), fetched.data(), fetched.size());
      times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    }
    std::sort(times.begin(), times.end());

    std::vector<double> scores;
    for (size_t i = 0; i < outputs.size(); ++i) {
      scores.push_back(Sqnr(outputs[i], test.outputs[i]));
      has_drifted_ |= !test.outputs[i].is_chosen && std::isfinite(scores[i]);
    }
    std::ostringstream notes;
    notes << std::fixed << std::setprecision(1);
    bool is_right = true;
    double lowest = INFINITY;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Tensor& expected = test.outputs[i];
      if (scores[i] >= expected.least_db) {
        lowest = std::min(lowest, scores[i]);
      } else if (expected.is_chosen && has_drifted_) {
        notes << "\n      " << output_names[i] << " differs, as a choice among values that are only close may";
      } else {
        notes << "\n      " << output_names[i] << " has " << scores[i] << " dB, and needs " << expected.least_db;
        is_right = false;
      }
    }
    std::cout << std::fixed << std::setprecision(2) << (is_right ? "pass  " : "FAIL  ") << test.file << ": "
              << times[times.size() / 2] << " ms";
    if (is_right && std::isfinite(lowest)) std::cout << ", " << std::setprecision(1) << lowest << " dB";
    if (notes.str().empty() && !std::isfinite(lowest)) std::cout << ", identical";
    std::cout << notes.str() << std::endl;
    has_passed_ &= is_right;
  }

  Plan plan_;
  Ort::Env env_{ORT_LOGGING_LEVEL_ERROR, "selftest"};
  std::vector<Ort::ConstEpDevice> devices_;
  int runs_ = 1;
  bool is_for_gpu_ = false;
  bool has_passed_ = true;
  bool has_drifted_ = false;  // Some output so far was not identical to the expected one.
};

void SetUnlessSet(const char* name, const fs::path& value) {
  if (std::getenv(name)) return;
#ifdef _WIN32
  _wputenv_s(fs::path(name).c_str(), value.c_str());
#else
  setenv(name, value.c_str(), 1);
#endif
}

int Main(const std::vector<fs::path>& arguments) {
  const bool has_runs = arguments.size() == 3;
  if ((arguments.size() != 2 && !has_runs) || (has_runs && std::atoi(arguments[2].string().c_str()) < 1)) {
    std::cerr << "usage: selftest EXPORT_FOLDER PROVIDER_LIBRARY [RUNS]\n";
    return 2;
  }
  try {
    SetUnlessSet("ORT_DISABLE_TELEMETRY", "1");
    if (!OrtGetApiBase()->GetApi(ORT_API_VERSION)) throw std::runtime_error("ONNX Runtime is older than its headers");
    const fs::path library = fs::absolute(arguments[1]);
    // The NPU's side of QNN lies beside the provider, and is found only through this variable.
    SetUnlessSet("ADSP_LIBRARY_PATH", library.parent_path());
    // On Windows the provider aborts on a path outside the system's code page, so files are named from inside.
    fs::current_path(arguments[0]);
    SelfTest test(library);
    int runs = 21;
    if (has_runs) {
      runs = std::atoi(arguments[2].string().c_str());
    } else if (test.IsEmulated()) {
      runs = 1;
    }
    const bool has_passed = test.Run(runs);
    std::string place = "the " + test.Processor();
    if (test.IsEmulated()) place = "Qualcomm's emulator, whose times say nothing about a device";
    std::cout << (has_passed ? "PASS" : "FAIL") << ", with ONNX Runtime " << Ort::GetVersionString() << " on " << place
              << ". Times are the median of " << runs << "." << std::endl;
    return has_passed ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << std::endl;
    return 2;
  }
}

}  // namespace

#ifdef _WIN32
int wmain(int count, wchar_t** arguments) { return Main({arguments + 1, arguments + count}); }
#else
int main(int count, char** arguments) { return Main({arguments + 1, arguments + count}); }
#endif
