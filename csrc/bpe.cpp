// Byte-pair encoding over a vocabulary as GGUF stores it, so that no token has to become an object of its own.
#include "bpe.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "require.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace treadle {
namespace {

constexpr int kNone = -1;

// Each string follows its length, which has eight bytes.
std::vector<std::string_view> strings_in(std::string_view data) {
  std::vector<std::string_view> strings;
  while (!data.empty()) {
    uint64_t length;
    require(data.size() >= sizeof length, "a string's length is cut short");
    std::memcpy(&length, data.data(), sizeof length);
    data.remove_prefix(sizeof length);
    require(length <= data.size(), "a string is cut short");
    strings.push_back(data.substr(0, length));
    data.remove_prefix(length);
  }
  return strings;
}

// A hash table of the indices of things that lie elsewhere. It is never more than half full.
class Index {
 public:
  explicit Index(size_t count) : slots_(std::bit_ceil(2 * count + 2), kNone) {}

  // The index that `matches`, or kNone.
  int find(uint64_t hash, auto matches) const { return slots_[place_of(hash, matches)]; }
  // The same, to be written to.
  int& slot(uint64_t hash, auto matches) { return slots_[place_of(hash, matches)]; }

 private:
  size_t place_of(uint64_t hash, auto matches) const {
    const size_t mask = slots_.size() - 1;
    size_t place = (hash * 0x9e3779b97f4a7c15) >> 32 & mask;
    while (slots_[place] != kNone && !matches(slots_[place])) place = (place + 1) & mask;
    return place;
  }

  std::vector<int> slots_;
};

// It never changes, so any thread may use it.
class Bpe {
 public:
  // With `scores`, neighbours merge if they spell a token whose score is a number, the highest first. Otherwise they
  // merge in the order of `merges`, each of which is two tokens with a space between them.
  Bpe(std::string tokens, std::string_view merges, std::vector<float> scores, bool byte_fallback, bool whole_words)
      : data_(std::move(tokens)),
        tokens_(strings_in(data_)),
        scores_(std::move(scores)),
        whole_words_(whole_words),
        ids_(tokens_.size()) {
    require(scores_.empty() || scores_.size() == tokens_.size(), "there is not one score for each token");
    for (int id = 0; id < std::ssize(tokens_); ++id) {
      int& slot = ids_.slot(hash_of(tokens_[id]), [&](int other) { return tokens_[other] == tokens_[id]; });
      if (slot == kNone) slot = id;
    }
    for (unsigned byte = 0; byte < byte_ids_.size(); ++byte) {
      char name[8];
      std::snprintf(name, sizeof name, "<0x%02X>", byte);
      byte_ids_[byte] = byte_fallback ? id_of(name) : kNone;
    }
    read_merges(strings_in(merges));
  }
  Bpe(const Bpe&) = delete;

  int id_of(std::string_view token) const {
    return ids_.find(hash_of(token), [&](int id) { return tokens_[id] == token; });
  }

  // A word whose id is known, because that is not negative, stays one token.
  std::vector<int> encode(const std::vector<std::string>& words, const std::vector<int>& known_ids) const {
    require(words.size() == known_ids.size(), "there is not one id for each word");
    std::vector<int> ids;
    Scratch scratch;
    for (size_t index = 0; index < words.size(); ++index) {
      int id = known_ids[index];
      if (id < 0 && whole_words_) id = id_of(words[index]);
      if (id < 0) {
        encode_word(words[index], scratch, ids);
      } else {
        ids.push_back(id);
      }
    }
    return ids;
  }

 private:
  struct Merge {
    int left, right, merged;
  };
  // A part of a word, in a linked list. Its text is empty once it has merged into the part before it.
  struct Symbol {
    std::string_view text;
    int id, previous, next;
  };
  // Two neighbours that can merge. It is out of date if they no longer have `length` bytes together.
  struct Candidate {
    double priority;
    int left, merged;
    size_t length;

    bool operator<(const Candidate& other) const {
      return priority < other.priority || (priority == other.priority && left > other.left);
    }
  };
  struct Scratch {
    std::vector<Symbol> symbols;
    std::vector<Candidate> heap;
  };

  static uint64_t hash_of(std::string_view text) { return std::hash<std::string_view>()(text); }
  static uint64_t hash_of(int left, int right) { return uint64_t(left) * 0x100000001b3 + uint64_t(right); }

  auto is_merge_of(int left, int right) const {
    return [=, this](int rank) { return merges_[rank].left == left && merges_[rank].right == right; };
  }

  void read_merges(const std::vector<std::string_view>& merges) {
    ranks_ = Index(merges.size());
    merges_.reserve(merges.size());
    std::string joined;
    for (const std::string_view text : merges) {
      const size_t space = text.find(' ');
      require(space != text.npos, "a merge is not two tokens");
      const std::string_view left = text.substr(0, space), right = text.substr(space + 1);
      merges_.push_back({id_of(left), id_of(right), id_of(joined.assign(left).append(right))});
      const Merge& merge = merges_.back();
      require(std::min({merge.left, merge.right, merge.merged}) != kNone, "a merge has a token that it lacks");
    }
    for (int rank = 0; const Merge& merge : merges_)
      ranks_.slot(hash_of(merge.left, merge.right), is_merge_of(merge.left, merge.right)) = rank++;
  }

  // One symbol for each character. Listed merges can make nothing of a character that is no token, so that falls back
  // to its bytes at once, or is dropped if there are no tokens for those.
  void split(std::string_view word, std::vector<Symbol>& symbols) const {
    const auto add = [&](std::string_view text, int id) {
      const int index = std::ssize(symbols);
      symbols.push_back({text, id, index - 1, index + 1});
    };
    while (!word.empty()) {
      const std::string_view character = word.substr(0, std::max(1, std::countl_one(uint8_t(word[0]))));
      word.remove_prefix(character.size());
      if (const int id = id_of(character); id != kNone || !scores_.empty()) {
        add(character, id);
        continue;
      }
      for (const char& byte : character)
        if (byte_ids_[uint8_t(byte)] != kNone) add({&byte, 1}, byte_ids_[uint8_t(byte)]);
    }
  }

  // Puts the symbol at `index` and the next one on the heap, if they can merge.
  void propose(int index, Scratch& scratch) const {
    auto& [symbols, heap] = scratch;
    if (index < 0 || symbols[index].next == std::ssize(symbols)) return;
    const Symbol &left = symbols[index], &right = symbols[left.next];
    const size_t length = left.text.size() + right.text.size();
    if (scores_.empty()) {
      const int rank = ranks_.find(hash_of(left.id, right.id), is_merge_of(left.id, right.id));
      if (rank == kNone) return;
      heap.push_back({-double(rank), index, merges_[rank].merged, length});
    } else {
      const int id = id_of({left.text.data(), length});
      if (id == kNone || std::isnan(scores_[id])) return;
      heap.push_back({scores_[id], index, id, length});
    }
    std::push_heap(heap.begin(), heap.end());
  }

  void encode_word(std::string_view word, Scratch& scratch, std::vector<int>& ids) const {
    require(word.size() < INT_MAX, "a word is too long");
    auto& [symbols, heap] = scratch;
    symbols.clear();
    split(word, symbols);
    const int end = std::ssize(symbols);
    for (int index = 0; index < end; ++index) propose(index, scratch);
    while (!heap.empty()) {
      std::pop_heap(heap.begin(), heap.end());
      const Candidate best = heap.back();
      heap.pop_back();
      Symbol& left = symbols[best.left];
      if (left.text.empty() || left.next == end) continue;
      Symbol& right = symbols[left.next];
      if (left.text.size() + right.text.size() != best.length) continue;
      left = {{left.text.data(), best.length}, best.merged, left.previous, right.next};
      right.text = {};
      if (left.next != end) symbols[left.next].previous = best.left;
      propose(left.previous, scratch);
      propose(best.left, scratch);
    }
    for (int index = 0; index != end; index = symbols[index].next) {
      if (symbols[index].id != kNone) {
        ids.push_back(symbols[index].id);
        continue;
      }
      for (const uint8_t byte : symbols[index].text)
        if (byte_ids_[byte] != kNone) ids.push_back(byte_ids_[byte]);
    }
  }

  const std::string data_;
  // These point into `data_`.
  const std::vector<std::string_view> tokens_;
  const std::vector<float> scores_;
  // Whether a word that is a token becomes that token, whatever the merges would make of it.
  const bool whole_words_;
  Index ids_, ranks_{0};
  std::vector<Merge> merges_;
  std::array<int, 256> byte_ids_;
};

using Scores = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

}  // namespace

void bind_bpe(nb::module_& module) {
  nb::class_<Bpe>(module, "Bpe")
      .def(
          "__init__",
          [](Bpe* self, nb::bytes tokens, nb::bytes merges, Scores scores, bool byte_fallback, bool whole_words) {
            const std::string_view token_data(tokens.c_str(), tokens.size()), merge_data(merges.c_str(), merges.size());
            const nb::gil_scoped_release unlocked;
            new (self) Bpe(std::string(token_data), merge_data, {scores.data(), scores.data() + scores.size()},
                           byte_fallback, whole_words);
          },
          "tokens"_a, "merges"_a, "scores"_a, "byte_fallback"_a, "whole_words"_a)
      .def("id_of", [](const Bpe& bpe, const std::string& token) { return bpe.id_of(token); })
      .def("encode", &Bpe::encode, "words"_a, "known_ids"_a, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace treadle
