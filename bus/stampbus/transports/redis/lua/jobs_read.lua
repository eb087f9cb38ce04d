return read_records()
