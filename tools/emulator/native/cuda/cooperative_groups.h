// Empty: every custom kernel names this namespace, but no kernel that uses it can run here.
namespace cooperative_groups {}
