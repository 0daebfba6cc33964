// Feeds tokens to a model in llama.cpp, as an application does. llama_cpp_peer.py is the other side.
//
// Usage: server MODEL CONTEXT
//
// A request is a line of numbers: threads, whether to time the nodes, the first token's position,
// and the tokens. The reply is the logits of the next token as bytes, and then a line for each timed
// node, up to an empty line: its operator, its name, its first operand's name, and its seconds.

#include <llama.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

struct NodeTimes {
  bool are_wanted = false;
  Clock::time_point start;
  std::ostringstream lines;
};

// The scheduler asks before each node whether to stop after it, and if so calls again there.
bool time_node(ggml_tensor* node, bool is_asking, void* state) {
  auto& times = *static_cast<NodeTimes*>(state);
  if (!times.are_wanted) return false;
  if (is_asking) {
    times.start = Clock::now();
  } else {
    const std::chrono::duration<double> spent = Clock::now() - times.start;
    times.lines << ggml_op_name(node->op) << '\t' << node->name << '\t'
                << (node->src[0] ? node->src[0]->name : "") << '\t' << spent.count() << '\n';
  }
  return true;
}

void log_errors(ggml_log_level level, const char* text, void*) {
  if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return EXIT_FAILURE;
  llama_log_set(log_errors, nullptr);
  llama_backend_init();
  llama_model_params on_processor = llama_model_default_params();
  on_processor.n_gpu_layers = 0;
  llama_model* model = llama_model_load_from_file(argv[1], on_processor);
  if (!model) return EXIT_FAILURE;

  NodeTimes times;
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = std::atoi(argv[2]);
  settings.cb_eval = time_node;
  settings.cb_eval_user_data = &times;
  llama_context* context = llama_init_from_model(model, settings);
  if (!context) return EXIT_FAILURE;
  const size_t logit_bytes = sizeof(float) * llama_vocab_n_tokens(llama_model_get_vocab(model));

  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream request(line);
    int threads = 1, position = 0;
    request >> threads >> times.are_wanted >> position;
    std::vector<llama_token> tokens{std::istream_iterator<llama_token>(request), {}};
    llama_set_n_threads(context, threads, threads);
    llama_memory_t cache = llama_get_memory(context);
    llama_memory_seq_rm(cache, 0, position, -1);
    // A batch follows the last token in the cache, so a gap would time the wrong position.
    if (llama_memory_seq_pos_max(cache, 0) + 1 != position ||
        llama_decode(context, llama_batch_get_one(tokens.data(), tokens.size())) != 0) {
      return EXIT_FAILURE;
    }
    std::cout.write(reinterpret_cast<const char*>(llama_get_logits_ith(context, -1)), logit_bytes);
    std::cout << times.lines.str() << std::endl;
    times.lines.str("");
  }
}
