from msgspec.structs import replace

from kvgrove.system.memory_files import close_file, read_file, write_file


def test_a_file_fills_buffers_of_exactly_its_size():
    file = write_file([memoryview(b"abc"), memoryview(b"de")])
    first, second = bytearray(1), bytearray(4)
    assert read_file(file, [memoryview(first), memoryview(second)])
    assert first + second == b"abcde"
    assert not read_file(file, [memoryview(bytearray(4))])
    assert not read_file(file, [memoryview(bytearray(6))])
    close_file(file)


def test_a_descriptor_that_is_used_again_is_not_taken_for_the_closed_file():
    old = write_file([memoryview(b"old")])
    close_file(old)
    new, buffer = write_file([memoryview(b"new")]), bytearray(3)
    assert not read_file(replace(old, descriptor=new.descriptor), [memoryview(buffer)])
    assert buffer == bytes(3)
    close_file(new)
