// What the examples share: a picture in, and detections out.
#pragma once

#include <cstdint>
#include <cstdio>
#include <fstream>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

struct Frame {
  int64_t height = 0, width = 0;
  std::vector<uint8_t> pixels;  // [height, width, 3], RGB
};

inline Frame read_ppm(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  const auto number = [&] {
    while ((file >> std::ws).peek() == '#') file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    int value = 0;
    file >> value;
    return value;
  };
  std::string magic;
  file >> magic;
  Frame frame;
  frame.width = number();
  frame.height = number();
  if (magic != "P6" || number() != 255 || frame.width < 1 || frame.height < 1) {
    throw std::runtime_error(path + " is not a binary PPM with 8 bits a channel");
  }
  file.get();  // the one blank between the header and the pixels
  frame.pixels.assign(std::istreambuf_iterator<char>(file), {});
  if (static_cast<int64_t>(frame.pixels.size()) / 3 < frame.height * frame.width) {
    throw std::runtime_error(path + " is cut short");
  }
  frame.pixels.resize(frame.height * frame.width * 3);
  return frame;
}

// A line each: label, score, x1, y1, x2, y2.
inline void print_detections(int64_t count, const float* boxes, const float* scores, const int32_t* labels) {
  for (int64_t i = 0; i < count; ++i) {
    const float* box = boxes + 4 * i;
    std::printf("%d %.4f %.2f %.2f %.2f %.2f\n", labels[i], scores[i], box[0], box[1], box[2], box[3]);
  }
}

// The `main` of each example.
inline int run(int argc, char** argv, void (*detect)(const char* library, const char* model, Frame& frame)) {
  if (argc != 4) {
    std::fprintf(stderr, "usage: %s ROIHEAD_LIBRARY MODEL PICTURE.ppm\n", argv[0]);
    return 2;
  }
  try {
    Frame frame = read_ppm(argv[3]);
    detect(argv[1], argv[2], frame);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
