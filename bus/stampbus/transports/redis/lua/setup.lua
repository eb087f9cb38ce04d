if not group_exists() then create_group() end
