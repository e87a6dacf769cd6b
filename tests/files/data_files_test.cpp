// HDF5, NetCDF-4, npz, images and indexes of safetensors. make_data_fixtures.py wrote the files.
#include <cmath>

#include <lockstep/lockstep.h>

#include "files/scratch.h"
#include "ops/close.h"
#include "support/expect.h"
#include "support/fixture_path.h"

namespace lockstep::test {
namespace {

std::filesystem::path data_file(const std::string& name) { return fixture_path("data") / name; }

Tensor counting_up() { return arange(24).reshape({4, 3, 2}); }

TEST(StoredArrays, GiveRowsInAnyOrder) {
  const std::vector<std::int64_t> rows{3, 0, 1, 2, 2};
  const Tensor expected = counting_up()[Tensor(Array::from_vector(rows, {5}))];
  for (const auto& [file, name, dtype] : std::vector<std::tuple<const char*, const char*, Dtype>>{
           {"fields.h5", "plain", Dtype::float64},
           {"fields.h5", "/group/big_endian", Dtype::int32},
           {"fields.h5", "half", Dtype::float32},
           {"fields.h5", "gzip", Dtype::float32},
           {"stored.npz", "a", Dtype::float32},
           {"compressed.npz", "b", Dtype::int32}}) {
    const StoredArray array = open_array(data_file(file), name);
    EXPECT_EQ(array.rows(rows).dtype(), dtype) << name;
    EXPECT_TRUE(are_close(Tensor(array.rows(rows)), expected)) << name;
    EXPECT_TRUE(are_close(Tensor(array.read()), counting_up())) << name;
    EXPECT_EQ(array.rows({}).shape(), (Shape{0, 3, 2}));
    EXPECT_ERROR(array.rows(std::vector<std::int64_t>{4}), file, name, "no row 4");
  }
  EXPECT_TRUE(equal(Tensor(open_array(data_file("fields.h5"), "flags").read()),
                    remainder(counting_up(), 2) == 1));
  EXPECT_EQ(open_array(data_file("fields.h5"), "number").read().item<double>(), 7.5);
  EXPECT_EQ(load_npz(data_file("compressed.npz")).size(), 2);
}

TEST(StoredArrays, NetCdfValuesAreUnpacked) {
  EXPECT_TRUE(
      holds(Tensor(open_array(data_file("packed.nc"), "t").read()), {271.5, NAN, 269, 280}));
}

TEST(StoredArrays, RefusalsNameTheFileAndTheCure) {
  const Scratch scratch;
  const auto fields = data_file("fields.h5");
  EXPECT_ERROR(open_array(fields, "u"), "fields.h5", "no array 'u'", "'group/big_endian'");
  EXPECT_ERROR(open_array(fields, "group"), "no array 'group'");
  EXPECT_ERROR(open_array(fields), "name", "'plain'");
  EXPECT_ERROR(open_array(fields, "text"), "fields.h5", "'text'", "not real numbers");
  EXPECT_ERROR(open_array(fields, "complex"), "'complex'", "not real numbers");
  EXPECT_ERROR(open_array(fields, "lzf"), "'lzf'", "HDF5_PLUGIN_PATH");
  EXPECT_ERROR(open_array(fields, "vast").read(), "'vast'", "MiB");
  EXPECT_ERROR(open_array(data_file("stored.npz"), "c"), "stored.npz", "no array 'c'", "'a', 'b'");
  EXPECT_ERROR(load_npz(data_file("stored.npz")), "stored.npz", "notes", "text");
  EXPECT_ERROR(load_npz(fields), "fields.h5", "not an npz file");
  EXPECT_ERROR(open_array(data_file("rgb.png"), "a"), "rgb.png", "a PNG image");
  EXPECT_ERROR(open_array(scratch.write("old.nc", "CDF\x01...."), "t"), "old.nc", "nccopy");
  EXPECT_ERROR(open_array(scratch / "none.h5", "t"), "none.h5", "No such file");
}

TEST(StoredArrays, ADamagedFileIsNeverReadAsOtherValues) {
  const Scratch scratch;
  for (const char* name : {"stored.npz", "compressed.npz"}) {
    const std::string whole = read_file(data_file(name));
    int refused = 0;
    for (std::size_t place = 0; place < whole.size(); place += 3) {
      std::string bytes = whole;
      bytes[place] ^= 0x10;
      try {
        EXPECT_TRUE(
            are_close(Tensor(open_array(scratch.write(name, bytes), "a").read()), counting_up()))
            << place;
      } catch (const Error&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 30);
  }
  for (const char* name : {"fields.h5", "compressed.npz"}) {
    const std::string whole = read_file(data_file(name));
    EXPECT_ERROR(open_array(scratch.write(name, whole.substr(0, whole.size() / 2)), "a"), name,
                 "damaged");
  }
}

TEST(Images, DecodeAsInPillow) {
  const auto expected = load_npz(data_file("pixels.npz"));
  EXPECT_EQ(expected.size(), 8);
  for (const auto& [name, pixels] : expected) {
    const Tensor ours(load_image(data_file(name)));
    ASSERT_EQ(ours.shape(), pixels.shape()) << name;
    // Versions of libjpeg may round differently.
    EXPECT_LE(abs(ours.to(Dtype::int32) - Tensor(pixels)).max().item<int>(),
              name.ends_with("jpg") ? 1 : 0)
        << name;
  }
}

TEST(Images, DamagedOnesAreRefusedAndSloppyOnesAreNot) {
  const Scratch scratch;
  const std::string jpeg = read_file(data_file("rgb.jpg"));
  const std::string png = read_file(data_file("rgb.png"));
  EXPECT_ERROR(load_image(scratch.write("cut.jpg", jpeg.substr(0, jpeg.size() - 20))), "cut.jpg",
               "Replace it");
  EXPECT_ERROR(load_image(scratch.write("cut.png", png.substr(0, png.size() - 40))), "cut.png",
               "Replace it");
  EXPECT_ERROR(load_image(scratch.write("page.jpg", "<html>")), "page.jpg", "a web page");
  const std::size_t frame = jpeg.find("\xff\xc0");
  EXPECT_ERROR(load_image(scratch.write(
                   "vast.jpg", std::string(jpeg).replace(frame + 5, 4, "\xea\x60\xea\x60"))),
               "vast.jpg", "60000 x 60000");

  const Tensor pixels(load_image(data_file("rgb.jpg")));
  EXPECT_TRUE(
      equal(Tensor(load_image(scratch.write("extra.jpg", std::string(jpeg).insert(frame, "abc")))),
            pixels));
  EXPECT_EQ(load_image(scratch.write("png.JPEG", png)).shape(), pixels.shape());
}

TEST(Images, AFolderHasAClassForEachSubfolder) {
  const Scratch scratch;
  const std::string png = read_file(data_file("rgb.png"));
  for (const char* name :
       {"train/dog/b.PNG", "train/dog/more/a.png", "train/cät/c.png", "val/dog/d.png"})
    scratch.write(name, png);
  for (const char* name :
       {"train/dog/._b.PNG", "train/.cache/x.png", "train/dog/notes.txt", "train/labels.csv"})
    scratch.write(name, "junk");
  const train::ImageOptions plain{
      .resize = 12, .crop = 8, .mean = {0, 0, 0.5}, .deviation = {1, 1, 0.25}};
  const train::ImageFolder folder(scratch / "train", plain);
  EXPECT_EQ(folder.classes(), (std::vector<std::string>{"cät", "dog"}));
  ASSERT_EQ(folder.size(), 3);
  const train::Batch batch = folder.batch(std::vector<std::int64_t>{2, 0});
  EXPECT_TRUE(holds(batch.targets, {1, 0}));
  const Tensor centre =
      Tensor(load_image(data_file("rgb.png"))).narrow(1, 2, 8).narrow(2, 4, 8) / 255;
  EXPECT_TRUE(are_close(batch.inputs[0], stack({centre[0], centre[1], 4 * centre[2] - 2}), 1e-6));

  train::ImageOptions augmenting = plain;
  augmenting.random_crop = augmenting.random_flip = true;
  const Tensor drawn = train::ImageFolder(scratch / "train", augmenting)
                           .batch(std::vector<std::int64_t>(200))
                           .inputs;
  const Tensor green = round(drawn.select(1, 1).select(1, 0) * 17);  // The number of the column.
  EXPECT_TRUE(holds(stack({green.min(), green.max()}), {0, 15}));
  EXPECT_TRUE(
      holds((green.select(1, 0) > green.select(1, 1)).to(Dtype::float32).mean(), {0.5}, 0.1));

  EXPECT_TRUE(holds(train::ImageFolder(scratch / "val", {.classes = folder.classes()})
                        .batch(std::vector<std::int64_t>{0})
                        .targets,
                    {1}));
  EXPECT_ERROR(train::ImageFolder(scratch / "train", {.classes = {"dog"}}), "cät", "not one of");
  EXPECT_ERROR(train::ImageFolder(scratch / "val/dog"), "val/dog", "no subfolders");
  EXPECT_ERROR(train::ImageFolder(scratch / "none"), "none", "No such file");
  scratch.write("train/dog/e.webp", "RIFF");
  EXPECT_ERROR(train::ImageFolder(scratch / "train"), "e.webp", "convert");
}

TEST(SafetensorsIndex, LoadsEachArrayFromItsFile) {
  const Scratch scratch;
  save_safetensors(scratch / "one.safetensors",
                   {{"a", Array::full({2}, 1)}, {"b", Array::full({2}, 9)}});
  save_safetensors(scratch / "two.safetensors", {{"b", Array::full({1}, 2)}});
  const auto load = [&](const std::string& map) {
    return load_safetensors(scratch.write("model.safetensors.index.json",
                                          R"({"metadata":{},"weight_map":)" + map + "}"));
  };
  const auto arrays = load(R"({"a":"one.safetensors","b":"two.safetensors"})");
  EXPECT_TRUE(holds(cat({Tensor(arrays.at("a")), Tensor(arrays.at("b"))}), {1, 1, 2}));
  EXPECT_ERROR(load(R"({"a":"two.safetensors"})"), "index.json", "'a'", "two.safetensors");
  EXPECT_ERROR(load(R"({"a":"three.safetensors"})"), "three.safetensors", "No such file");
  EXPECT_ERROR(load(R"({"a":"../one.safetensors"})"), "index.json", "not in the folder");
  EXPECT_ERROR(load("[1]"), "index.json", "weight_map");
}

}  // namespace
}  // namespace lockstep::test
